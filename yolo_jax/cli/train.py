"""Train a detector. With no --data, run the demo."""

import argparse

from yolo_jax.cli.flags import add_settings, given_settings
from yolo_jax.cli.process import cache_compilations, use_a_device_per_core
from yolo_jax.config import Config


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", help="a built-in recipe or a YAML file (default: yolov5n, or the size of --weights)"
    )
    add_settings(parser, Config())


def run(arguments: argparse.Namespace) -> None:
    use_a_device_per_core()
    cache_compilations()

    from yolo_jax.recipes import load_config
    from yolo_jax.training import train
    from yolo_jax.training.demo import with_demo_data
    from yolo_jax.weights import read_weights

    settings = given_settings(arguments, Config)
    if arguments.config is None and "weights" in settings:
        theirs = read_weights(settings["weights"]).spec.architecture
        settings = {
            "model.depth": theirs.depth,
            "model.width": theirs.width,
            "model.activation": theirs.activation,
        } | settings
    config = load_config(arguments.config or ("yolov5n" if "data" in settings else "demo"), settings)
    train(config if config.data else with_demo_data(config))
