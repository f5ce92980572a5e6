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
    if arguments.config is None and settings.get("weights"):
        spec = read_weights(settings["weights"]).spec
        inherited = {f"model.{name}": getattr(spec.architecture, name) for name in ("depth", "width", "activation")}
        settings = inherited | {"image_size": spec.image_size, "norm.epsilon": spec.epsilon} | settings
    config = load_config(arguments.config or ("yolov5n" if "data" in settings else "demo"), settings)
    train(config if config.data else with_demo_data(config))
