"""Test whether pretrained weights already find a dataset's objects.

A shared class name doesn't show that they do. COCO's `car` may be a toy, a thermal image or a car seen from above, and
two datasets without class names both have a class "0".
"""

import dataclasses
import logging
import math

import numpy as np
from jaxtyping import Bool, Int

from yolo_jax import hosts
from yolo_jax.config import EVALUATION
from yolo_jax.data.example import Annotation, Split
from yolo_jax.evaluation.matching import overlapping_pairs, truth_boxes
from yolo_jax.inference import Detector, Found
from yolo_jax.inference.inputs import Encoded
from yolo_jax.models import ModelBuilder, build_model
from yolo_jax.threads import map_ahead
from yolo_jax.weights import Weights
from yolo_jax.weights.shapes import shapes_of, variable_shapes

logger = logging.getLogger(__name__)

SAMPLED_IMAGES = 32
MIN_SCORE = 0.1  # of a detection that counts
MIN_RECALL = 0.15


def is_familiar(
    weights: Weights, training: Split, rows: Int[np.ndarray, "classes"], image_size: int, builder: ModelBuilder | None
) -> bool:
    """Whether the weights' recall on a sample of the training images shows that they know the classes they share.

    `rows` gives each of the dataset's classes its position among the weights' classes, or −1.
    """
    builder = builder if weights.spec.builder else None
    if variable_shapes(build_model(weights.spec, builder)) != shapes_of(weights.variables):
        return True  # They can't be run without the model that they were trained in, so the names have to do.
    labelled = [index for index, each in enumerate(training.annotations) if _is_shared(each, rows).any()]
    sample = labelled[:: max(len(labelled) // SAMPLED_IMAGES, 1)][:SAMPLED_IMAGES]
    if not sample:
        return True

    def read(index: int) -> Encoded:
        annotation = training.annotations[index]
        return Encoded(annotation.name, training.read_image(index), annotation.size)

    # In float32, a run that resumes on other hardware gets the same answer.
    stride = weights.spec.traits.stride
    settings = dataclasses.replace(EVALUATION, image_size=stride * math.ceil(image_size / stride), precision="float32")
    detector = Detector(weights, settings, builder)
    detector.warn_at_limit = False
    results = detector.try_predict(map_ahead(read, sample, training.readers))
    recalled = [
        is_recalled
        for index, found in zip(sample, results, strict=True)
        if isinstance(found, Found)  # The check before training names unreadable images.
        for is_recalled in _recalled(training.annotations[index], found, rows)
    ]
    recall = hosts.gather(sum(recalled) / max(len(recalled), 1), "the recall of the pretrained weights")[0]
    if recall < MIN_RECALL:
        logger.info(
            "The weights share class names with the data, but find only %.0f%% of those objects in %d training images. "
            "They are fine-tuned as for new classes.",
            *(100 * recall, len(sample)),
        )
    return bool(recall >= MIN_RECALL)


def _is_shared(annotation: Annotation, rows: Int[np.ndarray, "classes"]) -> Bool[np.ndarray, "boxes"]:
    return (rows[annotation.labels] >= 0) & ~annotation.crowd


def _recalled(annotation: Annotation, found: Found, rows: Int[np.ndarray, "classes"]) -> Bool[np.ndarray, "shared"]:
    """For each ground-truth box of a shared class, whether a detection of that class has an IoU of 0.5 with it."""
    confident = found.scores > MIN_SCORE
    ground_truth = truth_boxes(annotation, found), rows[annotation.labels]
    pairs = overlapping_pairs(found.boxes[confident], found.labels[confident], *ground_truth)
    return np.isin(np.flatnonzero(_is_shared(annotation, rows)), pairs.truths)
