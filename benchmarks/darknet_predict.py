"""Run Darknet's files over a folder, twice, in one program. Prints the second pass's time and boxes as JSON.

Runs in either environment: darknet_predict.py ours|opencv WEIGHTS CFG FOLDER SIZE IOU
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

SCORE = 0.25

program, weights, cfg, folder, size, iou = sys.argv[1:]
paths = sorted(map(str, Path(folder).iterdir()))

if program == "ours":
    import yolo_jax

    detector = yolo_jax.load(weights, cfg=cfg, image_size=int(size), score=SCORE, iou=float(iou), nms="plain")

    def detect_all() -> list[np.ndarray]:
        return [np.column_stack([found.boxes, found.scores, found.labels]) for found in detector.predict(paths)]
else:
    import cv2

    # OpenCV zeroes the scores under a [region]'s `thresh`, which Darknet uses only in training.
    layers = re.sub(rb"(?m)^thresh\s*=.*", b"thresh=%g" % SCORE, Path(cfg).read_bytes())
    network = cv2.dnn.readNetFromDarknet(np.frombuffer(layers, np.uint8), np.fromfile(weights, np.uint8))

    def detect(path: str) -> np.ndarray:
        image = cv2.imread(path)
        network.setInput(cv2.dnn.blobFromImage(image, 1 / 255, (int(size), int(size)), swapRB=True))
        rows = np.concatenate(network.forward(network.getUnconnectedOutLayersNames()))
        rows = rows[rows[:, 4] > SCORE]
        scores, labels, extent = rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1), image.shape[1::-1]
        corners, sides = (rows[:, :2] - rows[:, 2:4] / 2) * extent, rows[:, 2:4] * extent
        kept = list(cv2.dnn.NMSBoxesBatched(np.hstack([corners, sides]), scores, labels, SCORE, float(iou)))
        boxes = np.clip(np.hstack([corners, corners + sides]), 0, extent * 2)
        return np.column_stack([boxes, scores, labels])[kept]

    def detect_all() -> list[np.ndarray]:
        return list(map(detect, paths))


detect_all()
began = time.perf_counter()
detections = detect_all()
milliseconds = 1000 * (time.perf_counter() - began) / len(paths)
print(json.dumps({"milliseconds": milliseconds, "detections": [each.tolist() for each in detections]}))
