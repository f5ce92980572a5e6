"""The `yolo-jax` command. Each subcommand imports what it needs only when it runs, so that `--help` is quick."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from yolo_jax.cli import anchors, compare, convert, evaluate, predict, simulate, train
from yolo_jax.cli.flags import refuse_unknown
from yolo_jax.cli.process import log_to_terminal, restart_with_huge_pages
from yolo_jax.errors import UserError

COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "anchors": anchors,
    "convert": convert,
    "compare": compare,
    "simulate": simulate,
}
INTERRUPTED = 130


def start(*first: str) -> NoReturn:
    """Be the whole process: run `first` and then the command line's arguments."""
    restart_with_huge_pages()
    sys.exit(main([*first, *sys.argv[1:]]))


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("yolo-jax", description="Train, evaluate and run YOLO object detectors.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_flags(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    arguments, unknown = parser.parse_known_args(argv)
    try:
        refuse_unknown(unknown, subparsers.choices[arguments.command])
        with log_to_terminal():
            COMMANDS[arguments.command].run(arguments)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    return 0
