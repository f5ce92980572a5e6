"""Score a model on a labelled dataset."""

import argparse
import dataclasses
import functools
import json
import typing
from typing import Any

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
    parser.add_argument("--report", metavar="FILE.html", help="write a page of curves, confusions and the worst images")
    parser.add_argument("--coco-json", metavar="FILE", help="write the detections here, as COCO's results")
    add_settings(parser, EVALUATION, without=("classes",))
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
    from yolo_jax.evaluation.coco import warn_of_dense_images
    from yolo_jax.evaluation.evaluate import check_scorable, predict_split
    from yolo_jax.inference import load
    from yolo_jax.storage import absolute

    settings = dataclasses.asdict(EVALUATION) | given_settings(arguments, Inference)
    model = load(arguments.weights, cfg=arguments.cfg, names=arguments.names, **settings)
    if model.spec.task != "detection" and (arguments.metric != "coco" or arguments.report or arguments.coco_json):
        raise UserError(
            f"{arguments.weights} is a classifier, and is scored by top-1 and top-5. "
            "Leave out --metric, --report and --coco-json."
        )
    opener = open_dataset if model.spec.task == "detection" else open_classified
    dataset = opener(arguments.data, arguments.data_dir)
    unscored = bool(arguments.coco_json and not (arguments.json or arguments.report))  # a test split has no labels
    split = dataset.for_evaluation(arguments.split, labelled=not unscored)
    split = dataclasses.replace(split, classes=split.classes or model.classes)
    if not unscored:
        check_scorable(split)
    for written in filter(None, (arguments.json, arguments.coco_json, arguments.report)):
        if str(absolute(written)) in (split.origin, dataset.origin):
            raise UserError(f"{written} holds the dataset's labels. Name another file to write.")
    if hosts.count() > 1:
        hosts.agree(model.identity() | {"the data": split.identity(), "metric": arguments.metric})
    if arguments.metric == "coco":
        warn_of_dense_images(split)
    total, hidden = len(hosts.own_share(range(len(split)))), None if hosts.is_first() else True
    progress = functools.partial(tqdm, total=total, unit=" images", disable=hidden, leave=False)
    results = predict_split(model, split, progress)
    if hosts.is_first():
        _show(arguments, model, split, results)


def _show(arguments: argparse.Namespace, model: Any, split: Any, results: list[Any]) -> None:
    from yolo_jax.evaluation.coco_results import encode_results
    from yolo_jax.evaluation.evaluate import is_scorable, score
    from yolo_jax.report.progress import describe_metrics
    from yolo_jax.storage import replace_file, to_path

    print(f"{split.origin}: {len(split)} images at {model.image_size} px")
    if is_scorable(split):
        print(describe_metrics(metrics := score(split, results, arguments.metric)))
    if arguments.json:
        replace_file(to_path(arguments.json), f"{json.dumps(metrics, indent=2)}\n".encode())
    if arguments.coco_json:
        replace_file(to_path(arguments.coco_json), encode_results(split, results))
    if arguments.report:
        from yolo_jax.evaluation.page import render

        metrics = metrics if arguments.metric == "coco" else score(split, results, "coco")
        page = render(split, results, metrics, weights=arguments.weights, settings=model.program.suppression)
        replace_file(to_path(arguments.report), page)
