"""Find objects in images."""

import argparse

from yolo_jax.cli.flags import add_settings, add_weights, given_settings
from yolo_jax.cli.process import cache_compilations
from yolo_jax.config import Inference
from yolo_jax.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="an image, or a folder of them")
    add_weights(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="write detections.jsonl here, in place of a summary on the terminal"
    )
    parser.add_argument("--draw", action="store_true", help="also write each image with its boxes, to DIR/pictures")
    add_settings(parser, Inference())


def run(arguments: argparse.Namespace) -> None:
    if arguments.draw and not arguments.out:
        raise UserError("--draw needs a place for the pictures. Add --out DIR.")
    cache_compilations()

    from etils import epath

    from yolo_jax.inference import load
    from yolo_jax.inference.inputs import each_image
    from yolo_jax.report.detections import report_detections

    detector = load(arguments.weights, cfg=arguments.cfg, names=arguments.names, **given_settings(arguments, Inference))
    sources = list(each_image(arguments.sources))
    if not any(epath.Path(str(source)).exists() for source in sources):
        raise UserError(f"{sources[0]}: no such file or folder. Check the path.")
    images, unreadable = report_detections(detector.try_predict(sources), arguments.out, draw=arguments.draw)
    if unreadable:
        raise UserError(f"{unreadable} of {images} images could not be read.")
