"""Train a detector or a classifier. With no --data, run the demo."""

import argparse

from yolo_jax.cli.flags import add_settings, given_settings
from yolo_jax.cli.process import cache_compilations, use_a_device_per_core
from yolo_jax.config import Config


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", help="a built-in recipe or a YAML file (default: yolov5n, or the one that suits --weights or --cfg)"
    )
    add_settings(parser, Config())


def run(arguments: argparse.Namespace) -> None:
    use_a_device_per_core()
    cache_compilations()

    from yolo_jax.training import train
    from yolo_jax.training.demo import with_demo_data
    from yolo_jax.training.origin import choose_config

    settings = given_settings(arguments, Config)
    is_demo = not settings.keys() & {"data", "weights", "cfg", "task", "model.family"}
    config = choose_config(arguments.config or ("demo" if is_demo else None), settings)
    train(config if config.data else with_demo_data(config))
