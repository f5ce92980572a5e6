"""One flag for each setting of a dataclass. Values stay text until the settings are validated."""

import argparse
import functools
import json
import re
import typing
from collections.abc import Sequence
from typing import Any, Literal

from yolo_jax.config import Config, leaf_settings
from yolo_jax.errors import UserError, suggest


def add_settings(parser: argparse.ArgumentParser, defaults: Any) -> None:
    groups = functools.cache(lambda title: parser.add_argument_group(title or "settings"))
    for name, annotation, description in leaf_settings(type(defaults)):
        default = functools.reduce(getattr, name.split("."), defaults)
        options: dict[str, Any] = {"metavar": name.split(".")[-1].upper()}
        if annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(annotation) is Literal:
            options = {"metavar": "|".join(typing.get_args(annotation))}
        elif name == "model.anchors":
            options = {"metavar": "JSON", "type": _json_or_text}
        text = description if default is None else f"{description} (default: {default})"
        group = groups(name.split(".")[0] if "." in name else "")
        group.add_argument(f"--{name.replace('_', '-')}", dest=name, default=argparse.SUPPRESS, help=text, **options)


def given_settings(arguments: argparse.Namespace, kind: type) -> dict[str, Any]:
    names = {setting.name for setting in leaf_settings(kind)}
    return {name: value for name, value in vars(arguments).items() if name in names}


def add_data(parser: argparse.ArgumentParser) -> None:
    helps = {setting.name: setting.help for setting in leaf_settings(Config)}
    parser.add_argument("--data", required=True, help=helps["data"])
    parser.add_argument("--data-dir", help=helps["data_dir"])


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, help="a run's folder, a saved model or a YOLOv5 .pt")


def refuse_unknown(unknown: Sequence[str], parser: argparse.ArgumentParser) -> None:
    if unknown:
        flag, known = unknown[0].split("=")[0], re.findall(r"--[\w.-]+", parser.format_usage())
        raise UserError(f"{parser.prog} doesn't take '{flag}'. {suggest(flag, known)}")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
