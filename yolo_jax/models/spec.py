"""Everything about a detector but its weights."""

from dataclasses import dataclass
from typing import Literal

from yolo_jax.config import YOLOV5_ANCHORS, Anchors, Model


@dataclass(frozen=True)
class ModelSpec:
    architecture: Model
    classes: tuple[str, ...]
    image_size: int = 640
    resize: Literal["letterbox"] = "letterbox"
    epsilon: float = 1e-3  # of the norms
    builder: str | None = None  # the name of the user's own ModelBuilder, if one made the model; never imported

    @property
    def anchors(self) -> Anchors:
        return YOLOV5_ANCHORS if self.architecture.anchors == "auto" else self.architecture.anchors
