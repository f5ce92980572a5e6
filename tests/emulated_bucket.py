"""Cloud Storage on loopback: gcp-storage-emulator, behind a proxy that adds what it lacks, latency and failures."""

import http.client
import json
import logging
import random
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from gcp_storage_emulator.server import create_server

BUCKET, PAGE = "bucket", 20


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class EmulatedBucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Proxy)
        self.latency, self.failing, self.is_dead = 0, 0, False
        self.random, self.failures, self.strays, self.turn = random.Random(0), 0, [], threading.Lock()
        self.emulator_port = free_port()
        self.emulator = create_server("127.0.0.1", self.emulator_port, in_memory=True, default_bucket=BUCKET)
        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)

    def __enter__(self):
        self.emulator.start()
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.emulator.stop()
        assert not self.strays, "a client asked for credentials"

    def handle_error(self, *_):
        """A client that was killed."""

    def environment(self, home):
        """Keeps gcsfs, tensorstore and ArrayRecord on loopback and away from credentials. `job.py` does the rest."""
        place = f"127.0.0.1:{self.server_port}"
        emulators = ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL", "CLOUD_STORAGE_EMULATOR_ENDPOINT"]
        return {
            **dict.fromkeys(emulators, f"http://{place}"),
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], place),
            "FSSPEC_GCS": '{"token": "anon"}',
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            "EPATH_USE_TF": "0",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "HOME": str(home),
        }

    def ask(self, method, path, body=None, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self.emulator_port)
        connection.request(method, path, body, {"Host": f"127.0.0.1:{self.server_port}", **dict(headers)})
        response = connection.getresponse()
        return response.status, dict(response.getheaders()), response.read()

    def describe(self, name):
        status, _, body = self.ask("GET", f"/storage/v1/b/{BUCKET}/o/{quote(name, safe='')}")
        return json.loads(body) if status == 200 else {"generation": "0", "size": 0}

    def put(self, name, content):
        with self.turn:
            self.ask("POST", f"/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={quote(name)}", content)

    def put_folder(self, name, folder):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())
        return f"gs://{BUCKET}/{name}"

    def get(self, name):
        with self.turn:
            status, _, body = self.ask("GET", f"/download/storage/v1/b/{BUCKET}/o/{quote(name, safe='')}")
        return body if status == 200 else b""

    def names(self, prefix):
        with self.turn:
            listing = json.loads(self.ask("GET", f"/storage/v1/b/{BUCKET}/o?prefix={quote(prefix)}")[2])
        return [each["name"] for each in listing.get("items", [])]


class Proxy(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(server.latency)
        while server.is_dead:
            time.sleep(0.1)
        with server.turn:
            if self.path == "/" or "computeMetadata" in self.path:
                server.strays.append(self.path)
            fails = server.random.random() < server.failing
            server.failures += fails
            status, headers, content = (503, {}, b"") if fails else self.forward(body)
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = answer

    def forward(self, body):
        url, headers = urlsplit(self.path), {name.title(): value for name, value in self.headers.items()}
        query, in_body = dict(parse_qsl(url.query)), re.search(rb'"name": *("[^"]*")', body[:2000])
        name = query.get("name") or unquote(url.path.partition("/o/")[2]) or (in_body and json.loads(in_body[1]))
        if (wanted := query.get("ifGenerationMatch")) and wanted != self.server.describe(name)["generation"]:
            return 412, {}, b""
        if last := re.fullmatch(r"bytes=-(\d+)", headers.get("Range", "")):
            headers["Range"] = f"bytes={max(int(self.server.describe(name)['size']) - int(last[1]), 0)}-"
        status, headers, content = self.server.ask(self.command, self.path, body, headers)
        if query.get("alt") == "media" and status < 300:
            headers["x-goog-generation"] = self.server.describe(name)["generation"]
        if status == 200 and url.path.endswith("/o") and self.command == "GET" and "delimiter" not in query:
            items, start = json.loads(content).get("items", []), int(query.get("pageToken", 0))
            page = {"items": sorted(items, key=lambda each: each["name"])[start : start + PAGE]}
            content = json.dumps(
                page | ({"nextPageToken": str(start + PAGE)} if items[start + PAGE :] else {})
            ).encode()
        return status, headers, content
