import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from samples import make_found, make_split

from yolo_jax.data.classes import match_classes
from yolo_jax.data.sources import open_dataset
from yolo_jax.errors import UserError
from yolo_jax.evaluation.coco import SUMMARY, coco_metrics

BLANK = np.zeros((100, 100, 3), np.uint8)
A, B, C = [0, 0, 20, 20], [50, 50, 90, 90], [0, 60, 30, 90]


def found(boxes, labels):
    return make_found(boxes, np.linspace(0.9, 0.5, len(labels)), labels)


def test_the_references_detections_score_as_in_pycocotools(shared):
    truth = COCO(shared / "data/coco_val150/annotations/instances_val2017.json")
    detections = truth.loadRes(json.loads((shared / "oracles/detections_yolov5n_coco_val150.json").read_text()))
    oracle = COCOeval(truth, detections, "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()

    split, results = open_dataset(str(shared / "data/coco_val150")).for_evaluation(None), []
    for annotation in split.annotations:
        rows, image = detections.imgToAnns[annotation.image_id], truth.imgs[annotation.image_id]
        boxes, scores = np.array([row["bbox"] for row in rows]), np.array([row["score"] for row in rows])
        boxes[:, 2:] += boxes[:, :2]
        labels = np.searchsorted(sorted(truth.cats), [row["category_id"] for row in rows])
        results.append(make_found(boxes, scores, labels, image["width"], image["height"]))
    metrics = coco_metrics(split, results)
    assert [metrics[name] for name in SUMMARY] == pytest.approx(oracle.stats[:9], abs=1e-5)
    assert metrics["classes"][0]["ap"] == pytest.approx(oracle.eval["precision"][:, :, 0, 0, -1].mean(), abs=1e-5)


def test_scores_by_hand():
    split = make_split([BLANK], [[A, B, C]], [[0, 0, 1]], "abc")
    metrics = coco_metrics(split, [found([A, C, B], [0, 1, -1])])
    assert [row["ap"] for row in metrics["classes"]] == [pytest.approx(51 / 101), 1, None]
    assert coco_metrics(split, [found([], [])])["ap"] == 0


@pytest.mark.parametrize("detected", [[B], [A, B]])
def test_a_difficult_object_is_neither_a_miss_nor_a_false_alarm(detected):
    split = make_split([BLANK], [[A, B]], [[0, 0]], "a", difficult=[[True, False]])
    assert coco_metrics(split, [found(detected, [0] * len(detected))])["ap"] == pytest.approx(1)


def test_classes_match_by_name():
    assert match_classes(["sofa", "cat", "dog"], ["cat", "couch"], "data").tolist() == [1, 0, -1]
    assert match_classes(["sofa", "couch"], ["couch", "sofa"], "data").tolist() == [1, 0]
    assert match_classes(["sofa", "couch"], ["couch"], "data").tolist() == [-1, 0]
    assert match_classes(["0", "1"], ["cat", "dog"], "data").tolist() == [0, 1]
    assert match_classes(["0", "1"], ["1", "0"], "data").tolist() == [1, 0]
    for model, cause in [(["cat", "cow"], "lacks: dog"), (["0", "1", "2"], "no class names .* with --names")]:
        with pytest.raises(UserError, match=cause):
            match_classes(model, ["cat", "dog"], "data")
