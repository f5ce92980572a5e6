"""Every setting, as frozen dataclasses. This module imports no JAX, so that `--help` is quick.

A setting's annotation holds its limits and its line of help. `yolo_jax.recipes` fills and validates them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from annotated_types import Ge, Gt, Interval, Len, MinLen, MultipleOf

Auto = Literal["auto"]
Count = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
BelowOne = Annotated[float, Interval(ge=0, lt=1)]
ImageSize = Annotated[int, Interval(ge=32, le=8192), MultipleOf(32)]
Place = Annotated[str, MinLen(1)]
Precision = Literal["auto", "float32", "bfloat16"]
Anchors = tuple[Annotated[tuple[tuple[Positive, Positive], ...], MinLen(1)], ...]

GREY = 114  # fills the input wherever there is no image
YOLOV5_ANCHORS: Anchors = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)


class Settings:
    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False, "revalidate_instances": "always"}


@dataclass(frozen=True)
class Model(Settings):
    family: Annotated[Literal["yolov5"], "the architecture"] = "yolov5"
    depth: Annotated[Positive, "multiplies the number of bottlenecks"] = 0.33
    width: Annotated[Positive, "multiplies the number of channels"] = 0.25
    anchors: Annotated[
        Annotated[Anchors, Len(3, 3)] | Auto, "each level's [width, height] in pixels; auto is the weights' or YOLOv5's"
    ] = "auto"
    activation: Annotated[Literal["silu", "leaky", "mish", "hardswish", "relu"], "of every conv block"] = "silu"


@dataclass(frozen=True)
class Norm(Settings):
    kind: Annotated[Literal["bn"], "the normalisation"] = "bn"
    epsilon: Annotated[Positive, "added to the variance"] = 1e-3
    momentum: Annotated[BelowOne | Auto, "weight of the old running statistics"] = "auto"


@dataclass(frozen=True)
class Loss(Settings):
    box: Annotated[Literal["iou", "giou", "diou", "ciou"], "the box loss"] = "ciou"
    box_gain: Annotated[NonNegative | Auto, "auto is the box loss's own"] = "auto"
    objectness_gain: Annotated[NonNegative, "at 640 px"] = 1.0
    class_gain: Annotated[NonNegative | Auto, "for 80 classes; auto is 0.5, raised for fewer classes"] = "auto"
    anchor_ratio: Annotated[float, Gt(1), "a truth matches the anchors within this factor on both sides"] = 4.0
    label_smoothing: Annotated[BelowOne, "of the class targets"] = 0.0


@dataclass(frozen=True)
class Augment(Settings):
    mosaic: Annotated[Fraction, "probability that a sample is made of four images"] = 1.0
    mosaic_until: Annotated[Fraction, "share of the run after which Mosaic is off"] = 1.0
    fresh_partners: Annotated[bool, "decode three more images for each sample, rather than share the update's"] = False
    scale: Annotated[BelowOne, "zoom by 1 ± this"] = 0.5
    translate: Annotated[Fraction, "shift by ± this share of the image"] = 0.1
    rotate: Annotated[float, Interval(ge=0, le=180), "turn by ± these degrees"] = 0.0
    shear: Annotated[float, Interval(ge=0, lt=45), "shear by ± these degrees"] = 0.0
    flip: Annotated[Fraction, "probability of a left-right flip"] = 0.5
    flip_vertical: Annotated[Fraction, "probability of an upside-down flip"] = 0.0
    hue: Annotated[Fraction, "multiply the hue by 1 ± this"] = 0.015
    saturation: Annotated[Fraction, "multiply the saturation by 1 ± this"] = 0.7
    value: Annotated[Fraction, "multiply the brightness by 1 ± this"] = 0.4


@dataclass(frozen=True)
class Nominal(Settings):
    """What a recipe states, for the mean gradient of `batch` images in a long run."""

    batch: Annotated[Count, "images per update that these values are meant for"] = 64
    rate: Annotated[Positive | Auto, "peak learning rate; auto is the optimiser's usual one at 64"] = "auto"
    decay: Annotated[NonNegative | Auto, "weight decay of the kernels"] = "auto"
    clip: Annotated[Positive | Auto, "limit on the gradient's global norm"] = "auto"
    warmup_epochs: Annotated[NonNegative, "length of the warm-up"] = 3.0
    ema_updates: Annotated[Count, "updates that the weights' moving average looks back over"] = 10_000


@dataclass(frozen=True)
class Optimiser(Settings):
    kind: Annotated[Literal["adamw", "sgd"], "sgd has Nesterov momentum and YOLOv5's warm-up"] = "adamw"
    momentum: Annotated[BelowOne, "for AdamW, β₁"] = 0.9
    schedule: Annotated[Literal["linear", "cosine"], "how the rate falls"] = "linear"
    final_rate: Annotated[Fraction, "the last rate, as a share of the peak"] = 0.01
    nominal: Nominal = Nominal()
    rate: Annotated[Positive | Auto, "peak learning rate"] = "auto"
    body_rate: Annotated[NonNegative | Auto, "share of the rate for the backbone's and neck's kernels"] = "auto"
    decay: Annotated[NonNegative | Auto, "weight decay of the kernels"] = "auto"
    clip: Annotated[Positive | Auto, "limit on the gradient's global norm"] = "auto"
    warmup_steps: Annotated[Annotated[int, Ge(0)] | Auto, "length of the warm-up"] = "auto"
    ema_decay: Annotated[BelowOne | Auto, "of the weights' moving average"] = "auto"


@dataclass(frozen=True)
class Config(Settings):
    """One training run."""

    data: Annotated[Place | None, "a TFDS name or folder, a data.yaml, a COCO JSON file or a dataset's folder"] = None
    data_dir: Annotated[Place | None, "where TFDS keeps datasets (default: TFDS_DATA_DIR)"] = None
    weights: Annotated[Place | None, "start from a run's folder, a saved model or a YOLOv5 .pt"] = None
    out: Annotated[Place | None, "the run's folder (default: one in runs/, named after the settings)"] = None
    epochs: Annotated[Count, "passes over the training split"] = 100
    image_size: Annotated[ImageSize, "side of the square input; a multiple of 32"] = 640
    batch_size: Annotated[Count, "images per mini-batch, over all devices"] = 16
    accumulate: Annotated[Count, "mini-batches per update"] = 1
    seed: Annotated[int, Interval(ge=0, lt=2**31), "of the weights, the order of the data and the augmentation"] = 0
    precision: Annotated[Precision, "of activations; auto is bfloat16 on GPUs and TPUs"] = "auto"
    validate_every: Annotated[Count, "epochs between validations"] = 1
    model: Model = Model()
    norm: Norm = Norm()
    loss: Loss = Loss()
    augment: Augment = Augment()
    optimiser: Optimiser = Optimiser()


@dataclass(frozen=True)
class Suppression(Settings):
    """How scored boxes become detections. The defaults are those of `predict`."""

    score: Annotated[Fraction, "keep scores above this"] = 0.25
    iou: Annotated[Fraction, "suppress overlaps above this"] = 0.45
    max_boxes: Annotated[Count, "the most detections in one image"] = 1000
    nms: Annotated[Literal["plain", "diou"], "measure overlap by IoU or by DIoU"] = "plain"
    diou_exponent: Annotated[Positive, "of DIoU's distance penalty"] = 1.0
    agnostic: Annotated[bool, "let boxes of different classes suppress each other"] = False
    multi_label: Annotated[bool, "keep every class above the threshold, not just a box's best"] = False


@dataclass(frozen=True)
class Inference(Suppression):
    """How a Detector runs."""

    image_size: Annotated[ImageSize | None, "the input's long side (default: the model's own)"] = None
    square: Annotated[bool, "pad every image to a square, not to the nearest of five shapes"] = False
    batch_size: Annotated[Count | None, "images per call (default: 1 on a CPU, otherwise 32)"] = None
    precision: Annotated[Precision, "of activations; auto is bfloat16 on GPUs and TPUs"] = "auto"


EVALUATION = Inference(score=0.001, iou=0.6, max_boxes=300, multi_label=True, square=True)


class Setting(NamedTuple):
    name: str  # dotted
    annotation: Any
    help: str


def leaf_settings(kind: Any, prefix: str = "") -> Iterator[Setting]:
    """Every single setting of a dataclass and of its groups."""
    for field in fields(kind):
        if is_dataclass(field.type):
            yield from leaf_settings(field.type, f"{prefix}{field.name}.")
        else:
            annotation: Any = field.type
            yield Setting(prefix + field.name, annotation.__origin__, annotation.__metadata__[-1])
