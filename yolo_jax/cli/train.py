"""Train a detector or a classifier. With no --data, run the demo."""

import argparse
from collections.abc import Mapping
from typing import Any

from yolo_jax.cli.cluster import add_cluster_flags, join_hosts
from yolo_jax.cli.flags import add_settings, given_settings
from yolo_jax.cli.process import cache_compilations, use_a_device_per_core
from yolo_jax.config import Config


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", help="a built-in recipe or a YAML file (default: yolov5n, or the one that suits --weights or --cfg)"
    )
    add_settings(parser, Config(), without=("derived",))


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    add_cluster_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    use_a_device_per_core()
    cache_compilations()
    join_hosts(arguments)

    from yolo_jax import hosts
    from yolo_jax.training.launch import train

    with hosts.together():
        config = config_from(arguments.config, given_settings(arguments, Config))
    train(config)


def default_recipe(settings: Mapping[str, Any]) -> str | None:
    """None leaves it to the weights or the cfg."""
    return None if settings.keys() & {"data", "weights", "cfg", "task", "model.family"} else "demo"


def config_from(recipe: str | None, settings: Mapping[str, Any]) -> Config:
    from yolo_jax.training.demo import with_demo_data
    from yolo_jax.training.origin import choose_config

    config = choose_config(recipe or default_recipe(settings), settings)
    return config if config.data else with_demo_data(config)
