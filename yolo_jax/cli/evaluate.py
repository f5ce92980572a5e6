"""Score a model on a labelled dataset."""

import argparse
import dataclasses
import functools
import json
import typing

from yolo_jax.cli.cluster import add_cluster_flags, join_hosts
from yolo_jax.cli.flags import add_data, add_settings, add_weights, given_settings
from yolo_jax.cli.process import cache_compilations
from yolo_jax.config import EVALUATION, Inference, Metric
from yolo_jax.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    add_data(parser)
    parser.add_argument("--split", help="(default: the validation split)")
    parser.add_argument(
        "--metric", choices=typing.get_args(Metric), default="coco", help="of a detector (default: coco)"
    )
    parser.add_argument("--json", metavar="FILE", help="write all the metrics here")
    add_settings(parser, EVALUATION)
    add_cluster_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    cache_compilations()
    join_hosts(arguments)

    from yolo_jax import hosts

    with hosts.together():
        _score(arguments)


def _score(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from yolo_jax import hosts
    from yolo_jax.data.sources import open_classified, open_dataset
    from yolo_jax.evaluation import evaluate
    from yolo_jax.evaluation.coco import warn_of_dense_images
    from yolo_jax.inference import load
    from yolo_jax.report.progress import describe_metrics
    from yolo_jax.storage import replace_file, to_path

    settings = dataclasses.asdict(EVALUATION) | given_settings(arguments, Inference)
    model = load(arguments.weights, cfg=arguments.cfg, names=arguments.names, **settings)
    if model.spec.task != "detection" and arguments.metric != "coco":
        raise UserError(f"{arguments.weights} is a classifier, and is scored by top-1 and top-5. Leave out --metric.")
    opener = open_dataset if model.spec.task == "detection" else open_classified
    split = opener(arguments.data, arguments.data_dir).for_evaluation(arguments.split)
    if hosts.count() > 1:
        hosts.agree(model.identity() | {"the data": split.identity(), "metric": arguments.metric})
    if arguments.metric == "coco":
        warn_of_dense_images(split)
    total, hidden = len(hosts.own_share(range(len(split)))), None if hosts.is_first() else True
    progress = functools.partial(tqdm, total=total, unit=" images", disable=hidden, leave=False)
    metrics = evaluate(model, split, progress, metric=arguments.metric)
    if hosts.is_first():
        print(f"{split.origin}: {len(split)} images at {model.image_size} px\n{describe_metrics(metrics)}")
        if arguments.json:
            replace_file(to_path(arguments.json), f"{json.dumps(metrics, indent=2)}\n".encode())
