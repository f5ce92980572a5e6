"""The `yolo-jax` command. Each subcommand imports what it needs only when it runs, so that `--help` is quick."""

import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from yolo_jax.cli import anchors, compare, convert, evaluate, export, inspect, predict, simulate, summary, train
from yolo_jax.cli.failures import describe_failure
from yolo_jax.cli.flags import Parser, refuse_unknown
from yolo_jax.cli.process import collect_garbage_rarely, ignore_late_callbacks, prepare_libraries, restart_if_needed
from yolo_jax.cli.streams import escape_unencodable_output, log_to_terminal, silence_closed_pipes
from yolo_jax.cli.watchdog import exit_soon, watch_buckets
from yolo_jax.errors import Stopped
from yolo_jax.text import Lines, printable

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
        restart_if_needed()
    prepare_libraries()
    escape_unencodable_output()
    collect_garbage_rarely()
    ignore_late_callbacks()
    if status := main([*first, *sys.argv[1:]], watched=True):
        exit_soon(status)
    sys.exit(status)


def main(argv: Sequence[str], *, watched: bool = False) -> int:
    try:
        _run(argv, watched)
    except KeyboardInterrupt as stop:
        _report("Interrupted.")
        return 128 + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT)
    except Exception as error:
        if isinstance(error.__cause__ or error, BrokenPipeError) and silence_closed_pipes():
            return 128 + signal.SIGPIPE
        if (message := describe_failure(error, argv[0] if argv else None)) is None and not watched:
            raise
        _report(Lines(traceback.format_exc().splitlines()) if message is None else "error: " + message)
        return 1
    return 0


def _run(argv: Sequence[str], watched: bool) -> None:
    parser = Parser("yolo-jax", description="Train, evaluate and run YOLO object detectors.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_flags(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    try:
        arguments, unknown = parser.parse_known_args(argv)
        refuse_unknown(unknown, subparsers.choices[arguments.command])
        if watched:
            watch_buckets()
        with log_to_terminal():
            COMMANDS[arguments.command].run(arguments)
    except SystemExit:  # after --help
        _flush_output()
        raise
    _flush_output()


def _flush_output() -> None:
    """At the exit, a closed pipe or a full disk could no longer be handled."""
    if sys.stdout:
        sys.stdout.flush()


def _report(message: str) -> None:
    silence_closed_pipes()
    print(printable(message), file=sys.stderr)
