"""Everything about a model but its weights."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from yolo_jax.config import DARKNET_EPSILON, Anchors, Auto, Config, Model, Pyramid, Resize, Task
from yolo_jax.errors import UserError
from yolo_jax.models.darknet.graph import Graph, read_graph


class Traits(NamedTuple):
    """What a model has, and does, unless it is told otherwise."""

    anchors: Anchors
    activation: str
    resize: Resize
    loss: str
    nms_exponent: float | None = None  # of DIoU-NMS, if that is its NMS
    stride: int = 32  # the input's sides are multiples of this


class Parts(NamedTuple):
    """What a model is put together from, with no `auto` left."""

    backbone: str
    pyramid: Pyramid
    neck: str  # "own" is that of the head's family
    head: str  # a family


PARTS = {
    "yolov5": Parts("cspdarknet", "sppf", "pan", "yolov5"),
    "yolov4": Parts("cspdarknet53", "sppf", "pan", "yolov4"),
    "yolov4-tiny": Parts("cspdarknet-tiny", "none", "own", "yolov4-tiny"),
    "yolov2": Parts("darknet19", "none", "own", "yolov2"),
    "yolov2-tiny": Parts("darknet-tiny", "none", "own", "yolov2-tiny"),
}

_YOLOV5_ANCHORS = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
_YOLOV4_ANCHORS = (
    ((12, 16), (19, 36), (40, 28)),
    ((36, 75), (76, 55), (72, 146)),
    ((142, 110), (192, 243), (459, 401)),
)
_YOLOV4_TINY_ANCHORS = (((23, 27), (37, 58), (81, 82)), ((81, 82), (135, 169), (344, 319)))
_YOLOV2_CELLS = ((0.57273, 0.677385), (1.87446, 2.06253), (3.33843, 5.47434), (7.88282, 3.52778), (9.77052, 9.16828))
_YOLOV2 = Traits((tuple((32 * width, 32 * height) for width, height in _YOLOV2_CELLS),), "leaky", "letterbox", "yolov2")
TRAITS = {
    "yolov5": Traits(_YOLOV5_ANCHORS, "silu", "letterbox", "yolov5"),
    "yolov4": Traits(_YOLOV4_ANCHORS, "mish", "stretch", "yolov4", nms_exponent=0.6),
    "yolov4-tiny": Traits(_YOLOV4_TINY_ANCHORS, "leaky", "stretch", "yolov4", nms_exponent=0.6),
    "yolov2": _YOLOV2,
    "yolov2-tiny": _YOLOV2,
}


@dataclass(frozen=True)
class ModelSpec:
    architecture: Model
    classes: tuple[str, ...]
    image_size: int = 640  # the input's long side
    resize: Resize = "letterbox"  # a classifier takes the central square instead
    epsilon: float = 1e-3  # of the norms
    builder: str | None = None  # the name of the user's own ModelBuilder, if one made the model; never imported
    task: Task = "detection"
    aspect: float = 1.0  # the input's width over its height
    cfg: str | None = None  # for the family `cfg`: the text of its layers. Where the fields above differ, they hold

    @classmethod
    def from_cfg(cls, text: str, origin: str) -> "ModelSpec":
        """The model that a Darknet cfg describes. Its classes are named by their numbers."""
        graph = read_graph(text, origin)
        classes, (width, height) = tuple(map(str, range(graph.num_classes))), graph.input_shape
        spec = cls(Model("cfg", depth=1.0, width=1.0), classes, max(width, height), graph.resize, DARKNET_EPSILON)
        return dataclasses.replace(spec, task=graph.task, aspect=width / height, cfg=text)

    @classmethod
    def from_config(cls, config: Config, classes: tuple[str, ...], cfg: str | None = None) -> "ModelSpec":
        """The model that a recipe describes, or that it makes of a cfg's layers."""
        architecture = dataclasses.replace(config.model, family="cfg") if cfg else config.model
        spec = cls(architecture, classes, config.image_size, epsilon=config.norm.epsilon, task=config.task, cfg=cfg)
        return dataclasses.replace(spec, resize=spec.traits.resize if config.resize == "auto" else config.resize)

    @property
    def parts(self) -> Parts:
        """The backbone is by default the family's, and the pyramid and the neck are those that go with the head."""
        chosen = self.architecture
        parts = PARTS[chosen.family if chosen.head == "auto" else chosen.head]
        parts = parts._replace(backbone=PARTS[chosen.family].backbone)
        if chosen.backbone == "cspdarknet-spp":
            parts = parts._replace(pyramid="none")
        return parts._replace(**{name: value for name in Parts._fields if (value := getattr(chosen, name)) != "auto"})

    @property
    def traits(self) -> Traits:
        if self.cfg is not None:
            return _traits_of(read_graph(self.cfg))
        of_head = TRAITS[self.parts.head]
        # Only a head's own neck gives fewer than three levels.
        anchors = of_head.anchors if self.parts.neck == "own" or len(of_head.anchors) == 3 else _YOLOV4_ANCHORS
        return TRAITS[self.architecture.family]._replace(anchors=anchors, loss=of_head.loss)

    @property
    def activation(self) -> str:
        """The one that all blocks have, or `auto` where the model has its own mix."""
        is_mixed = self.cfg is not None or self.architecture.family == "yolov4" or self.parts.head == "yolov4"
        chosen = self.architecture.activation
        return self.traits.activation if chosen == "auto" and not is_mixed else chosen

    @property
    def strides(self) -> tuple[int, ...]:
        """Of a built-in model's levels."""
        return (8, 16, 32)[-len(self.traits.anchors) :]

    @property
    def own_nms(self) -> dict[str, Any]:
        """The settings of `Suppression` that this model predicts with, unless it is told otherwise."""
        chosen, exponent = self.architecture, self.traits.nms_exponent
        return {
            "nms": ("diou" if exponent else "plain") if chosen.nms == "auto" else chosen.nms,
            "diou_exponent": (exponent or 1.0) if chosen.diou_exponent == "auto" else chosen.diou_exponent,
        }

    @property
    def anchors(self) -> Anchors:
        return self.traits.anchors if self.architecture.anchors == "auto" else self.architecture.anchors

    def with_anchors(self, anchors: Anchors | Auto) -> "ModelSpec":
        return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, anchors=anchors))

    def input_shape(self, long_side: int | None = None) -> tuple[int, int]:
        """(width, height), at the model's own size or at another."""
        long_side, stride = long_side or self.image_size, self.traits.stride
        if long_side % stride:
            raise UserError(f"This model's image size must be a multiple of {stride}, and {long_side} is not.")
        short_side = stride * max(round(long_side / max(self.aspect, 1 / self.aspect) / stride), 1)
        return (long_side, short_side) if self.aspect > 1 else (short_side, long_side)


def _traits_of(graph: Graph) -> Traits:
    loss = "yolov2" if any(output.softmax for output in graph.outputs) else "yolov4"
    anchors = tuple(output.anchors for output in graph.outputs)
    return Traits(anchors, "leaky", graph.resize, loss, graph.nms_exponent, graph.stride)
