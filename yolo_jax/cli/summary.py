"""List a model's parts, with their parameters and FLOPs."""

import argparse

from yolo_jax.cli.flags import add_weights
from yolo_jax.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_weights(parser, required=False)
    parser.add_argument("--config", help="a recipe, whose model is shown for 80 classes (default: yolov5n)")
    parser.add_argument("--image-size", help="(default: the model's)")


def run(arguments: argparse.Namespace) -> None:
    from yolo_jax.data.classes import COCO_NAMES
    from yolo_jax.models import build_model
    from yolo_jax.models.cost import costs
    from yolo_jax.report.progress import describe_costs
    from yolo_jax.training.origin import choose_config, model_spec, read_origin

    given = {name: value for name in ("weights", "cfg", "names", "image_size") if (value := getattr(arguments, name))}
    config = choose_config(arguments.config, given)
    origin = read_origin(config)
    described = origin.weights.spec if origin.weights else origin.described
    if described and described.builder:
        raise UserError(f"{arguments.weights} was trained with your own model, which only your program can build.")
    spec = model_spec(config, described.classes if described else COCO_NAMES, origin, None)
    width, height = (described if described and described.cfg else spec).input_shape(config.image_size)
    print(
        f"{len(spec.classes)} classes, {width} × {height} px\n{describe_costs(costs(build_model(spec), width, height))}"
    )
