"""The `yolo-jax` command. Each subcommand imports what it needs only when it runs, so that `--help` is quick."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from yolo_jax.cli import anchors, compare, convert, evaluate, export, inspect, predict, simulate, summary, train
from yolo_jax.cli.cluster import is_lost_host
from yolo_jax.cli.flags import refuse_unknown
from yolo_jax.cli.process import collect_garbage_rarely, ignore_late_callbacks, log_to_terminal, restart_with_huge_pages
from yolo_jax.cli.watchdog import exit_soon, watch_buckets
from yolo_jax.errors import BucketError, Stopped, UserError

COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "inspect": inspect,
    "summary": summary,
    "anchors": anchors,
    "convert": convert,
    "compare": compare,
    "simulate": simulate,
}


def start(*first: str) -> NoReturn:
    """Be the whole process: run `first` and then the command line's arguments."""
    if not {"-h", "--help"} & set(sys.argv):
        restart_with_huge_pages()
    collect_garbage_rarely()
    ignore_late_callbacks()
    if status := main([*first, *sys.argv[1:]], watched=True):
        exit_soon(status)
    sys.exit(status)


def main(argv: Sequence[str], *, watched: bool = False) -> int:
    parser = argparse.ArgumentParser("yolo-jax", description="Train, evaluate and run YOLO object detectors.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_flags(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    arguments, unknown = parser.parse_known_args(argv)
    try:
        refuse_unknown(unknown, subparsers.choices[arguments.command])
        if watched:
            watch_buckets()
        with log_to_terminal():
            COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt as stop:
        print("Interrupted.", file=sys.stderr)
        return 128 + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT)
    except Exception as error:
        if (message := _describe(error)) is None and not watched:
            raise
        print(traceback.format_exc() if message is None else f"error: {message}", file=sys.stderr)
        return 1
    return 0


def _describe(error: Exception) -> str | None:
    """None for a fault of our own."""
    from yolo_jax.storage.buckets import is_clients_error

    if is_clients_error(error):
        return str(BucketError(f"A bucket failed: {error}"))
    if isinstance(error, UserError | BucketError | OSError):
        return str(error)
    if is_lost_host(error):
        return "Another host has stopped; its own output may say why. The same command goes on from the last save."
    return None
