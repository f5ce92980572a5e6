import dataclasses
import json
import tracemalloc

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from samples import make_found, make_split, write_darknet

import yolo_jax
from yolo_jax.cli import main
from yolo_jax.config import EVALUATION
from yolo_jax.data.classes import match_classes
from yolo_jax.data.sources import open_dataset
from yolo_jax.errors import UserError
from yolo_jax.evaluation.coco import SUMMARY, coco_metrics
from yolo_jax.evaluation.evaluate import with_room_for
from yolo_jax.evaluation.voc import voc_metrics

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


def pycocotools_scorer(split, results, limit):
    """A difficult object gets an area outside every range, so that pycocotools ignores it. Boxes are whole pixels."""

    def as_coco(rows):
        index = COCO()
        index.dataset = {
            "images": [{"id": each.image_id} for each in split.annotations],
            "categories": [{"id": label} for label in range(len(split.classes))],
            "annotations": [
                {"id": number, "image_id": image, "category_id": int(label), "bbox": [x, y, right - x, bottom - y]}
                | {"area": (right - x) * (bottom - y), "iscrowd": 0}
                | more
                for number, (image, (x, y, right, bottom), label, more) in enumerate(rows, 1)
            ],
        }
        index.createIndex()
        return index

    truths, detections = [], []
    for each, result in zip(split.annotations, results, strict=True):
        for row, box in enumerate((each.boxes.astype(float) * result.width).round()):
            area = -1 if each.difficult[row] else each.areas[row]
            more = {"iscrowd": int(each.crowd[row])} | ({} if np.isnan(area) else {"area": area})
            truths.append((each.image_id, box, each.labels[row], more))
        rows = zip(result.boxes, result.labels, result.scores, strict=True)
        detections += [(each.image_id, box, label, {"score": score}) for box, label, score in rows]
    scorer = COCOeval(as_coco(truths), as_coco(detections), "bbox")
    scorer.params.maxDets = sorted({1, 10, 100, limit})
    scorer.evaluate(), scorer.accumulate()
    return scorer.eval


@pytest.mark.parametrize(("seed", "most_objects", "classes"), [(0, 9, 4), (1, 9, 1), (2, 30, 2), (3, 130, 1)])
def test_random_cases_score_as_in_pycocotools(seed, most_objects, classes, monkeypatch):
    """Coarse boxes and scores give ties, IoUs of exactly a threshold, and areas of exactly 32² and 96²."""
    monkeypatch.setattr("yolo_jax.evaluation.coco.DETECTIONS_AT_ONCE", 400)
    monkeypatch.setattr("yolo_jax.evaluation.matching.PAIRS_AT_ONCE", 100)
    random, boxes, labels, results = np.random.default_rng(seed), [], [], []
    counts = [most_objects, 0, *random.integers(min(most_objects, 30), size=8)]
    for image, count in enumerate(counts):
        corners = 8 * random.integers(12, size=(count + 3, 2))
        every = np.hstack([corners, corners + random.choice([16, 32, 40, 96, 112], corners.shape)])
        every_label = random.integers(classes, size=len(every))
        boxes.append(every[:count]), labels.append(every_label[:count])
        rows = random.integers(len(every), size=[min(3 * count, 150), 5, 0, 120][image] if image < 4 else 2 * count)
        moved = every[rows] + 4 * random.integers(-1, 2, (len(rows), 4))
        named = np.where(random.random(len(rows)) < 0.9, every_label[rows], random.integers(-1, classes + 2, len(rows)))
        results.append(make_found(moved.astype(float), random.random(len(rows)).round(1), named, 210, 210))
    flags = [[random.random(count) < 0.1 for count in counts] for _ in range(2)]
    split = make_split(np.zeros((len(counts), 210, 210, 3), np.uint8), boxes, labels, "abcde"[: classes + 1], *flags)
    areas = (random.choice(np.float32([np.nan, np.nan, 500, 1024, 9216, 20_000]), count) for count in counts)
    rows = zip(split.annotations, random.permutation(len(counts)).tolist(), areas, strict=True)
    split = dataclasses.replace(split, annotations=[dataclasses.replace(a, image_id=n, areas=s) for a, n, s in rows])

    metrics = coco_metrics(split, results)
    assert metrics["max_per_class"] == (400 if most_objects > 100 else 100)
    oracle = pycocotools_scorer(split, results, metrics["max_per_class"])

    def mean(values):
        return pytest.approx(values[values >= 0].mean(), abs=1e-12) if (values >= 0).any() else None

    def aps(precision):
        whole, *by_size = np.moveaxis(precision[..., -1], -1, 0)
        return [mean(each) for each in (whole, whole[0], whole[5], *by_size)]

    recalls = [mean(oracle["recall"][:, :, 0, index]) for index in range(3)]
    assert [metrics[name] for name in SUMMARY] == aps(oracle["precision"]) + recalls and metrics["ap"] > 0.02
    for label, row in enumerate(metrics["classes"]):
        assert [row[name] for name in SUMMARY[:6]] == aps(oracle["precision"][:, :, label])


@pytest.mark.parametrize("scorer", [coco_metrics, lambda *given: voc_metrics(*given, eleven_points=False)])
def test_memory_does_not_grow_with_images_times_classes(scorer):
    """2 GB would allow 333 bytes for each of the 6 million detections in 20,000 images."""
    split = make_split([BLANK], [[A, B]], [[0, 1]], map(str, range(1200)))
    split = dataclasses.replace(split, annotations=split.annotations * 600)
    results = [found([A, B, C] * 100, range(300))] * len(split)
    tracemalloc.start()
    try:
        assert scorer(split, results)["ap"] == 1
        assert tracemalloc.get_traced_memory()[1] < 150 * 300 * len(split)
    finally:
        tracemalloc.stop()


def grid_of_boxes(count):
    return [[5 * (n % 20), 5 * (n // 20), 5 * (n % 20) + 4, 5 * (n // 20) + 4] for n in range(count)]


@pytest.mark.parametrize(("count", "limit"), [(100, 100), (101, 400), (200, 600)])
def test_perfect_detections_in_a_crowded_image_score_1(count, limit):
    boxes, labels = grid_of_boxes(count), [0] * count
    metrics = coco_metrics(make_split([BLANK], [boxes], [labels], "a"), [found(boxes, labels)])
    assert (metrics["ap"], metrics["max_per_class"], metrics["ar100"]) == (1, limit, pytest.approx(100 / count))


def test_max_boxes_follows_the_data_unless_it_was_chosen(tmp_path, capsys):
    weights, boxes = write_darknet(tmp_path), grid_of_boxes(400)
    crowded = make_split([BLANK], [boxes], [[0] * 400], "01")
    for settings, expected in [({}, 1200), (dataclasses.asdict(EVALUATION), 1200), ({"max_boxes": 300}, 300)]:
        assert with_room_for(yolo_jax.load(weights, **settings), crowded).settings.max_boxes == expected
    detector = yolo_jax.load(weights)
    assert with_room_for(detector, make_split([BLANK], [boxes[:100]], [[0] * 100], "01")) is detector

    (tmp_path / "a.png").write_bytes(crowded.read_image(0))
    objects = [{"id": n, "image_id": 1, "category_id": 0, "bbox": [*box[:2], 4, 4]} for n, box in enumerate(boxes)]
    document = {"images": [{"id": 1, "file_name": "a.png", "width": 100, "height": 100}], "annotations": objects}
    (tmp_path / "val.json").write_text(
        json.dumps(document | {"categories": [{"id": n, "name": f"{n}"} for n in (0, 1)]})
    )
    command = ["eval", f"--weights={weights}", f"--data={tmp_path}/val.json", f"--json={tmp_path}/scores.json"]
    for flags, expected in [([], 1200), (["--max-boxes", "300"], 300)]:
        assert main(command + flags) == 0
        scores = json.loads((tmp_path / "scores.json").read_text())
        assert (scores["max_boxes"], scores["max_per_class"]) == (expected, 1200)
        assert f"up to {expected} detections in an image, and 1200 of one class" in capsys.readouterr().out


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
