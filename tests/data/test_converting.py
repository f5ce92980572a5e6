import io
import itertools
import os

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from samples import make_split

from yolo_jax.cli import main
from yolo_jax.data.convert import write_tfds
from yolo_jax.data.sources import open_dataset

FORMATS = ("yolo", "voc", "coco", "tfds")
NAMES = ["no", "on", "1", "1.50", "null", "a <b> & 'c'", "猫", "x: y # z", "unused"]


def convert(source, out, kind):
    assert main(["convert", "--data", str(source), "--out", str(out), "--format", kind]) == 0
    return out


def random_split(random, classes, **flags):
    sizes = random.integers(3, 90, (random.integers(2, 6), 2))
    counts = [2, *random.integers(0, 5, len(sizes) - 1)]
    boxes = [np.sort(random.random((n, 2, 2)), axis=1) * size[::-1] for n, size in zip(counts, sizes, strict=True)]
    images = [random.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    marks = {name: [np.arange(n) == index for n in counts] for name, index in flags.items()}
    return make_split(images, boxes, [random.integers(0, len(classes) - 1, n) for n in counts], classes, **marks)


@pytest.mark.parametrize(("seed", "pair"), list(enumerate(itertools.product(FORMATS, repeat=2))))
def test_a_dataset_goes_round_every_pair_of_formats(tmp_path, seed, pair):
    random = np.random.default_rng(seed)
    classes = random.permutation(NAMES).tolist()
    splits = {name: random_split(random, classes) for name in ("train", "validation", "test")}
    write_tfds(splits, source := tmp_path / "start")
    for index, kind in enumerate([*pair, pair[0]]):
        source = convert(source, tmp_path / f"my [{index}] images", kind)
    dataset = open_dataset(source)
    assert list(dataset.classes) == classes and len(dataset.split_names) == 3
    for name, split in splits.items():
        again = dataset.split(name)
        assert len(again) == len(split) and all("background" in problem.kind for problem in again.problems)
        for index, (before, after) in enumerate(zip(split.annotations, again.annotations, strict=True)):
            assert again.read_image(index) == split.read_image(index) and list(after.labels) == list(before.labels)
            np.testing.assert_allclose(after.boxes, before.boxes, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "crowd", "difficult", "said"),
    [("coco", [1, 0], [0, 1], ""), ("voc", [0, 0], [1, 1], "become difficult"), ("yolo", [0], [0], "are left out")],
)
def test_what_a_format_cannot_hold_is_said(tmp_path, capsys, kind, crowd, difficult, said):
    write_tfds({"val": random_split(np.random.default_rng(0), NAMES, crowd=0, difficult=1)}, tmp_path / "start")
    first = open_dataset(convert(tmp_path / "start", tmp_path / "out", kind)).read("val").annotations[0]
    assert (list(first.crowd), list(first.difficult)) == (crowd, difficult) and said in capsys.readouterr().err
    if kind == "coco":
        assert len(COCO(tmp_path / "out/annotations/instances_val.json").getAnnIds(imgIds=1)) == 2


def odd_dataset(root, stems, classes):
    root.mkdir()
    (root / "classes.txt").write_text(classes)
    for grey, stem in enumerate(stems):
        Image.new("L", (20, 20), grey).save(root / f"{stem}.png")
        (root / f"{stem}.txt").write_text("0 0.5 0.5 0.5 0.5")
    return root


@pytest.mark.parametrize("kind", FORMATS)
def test_any_file_name_opens_again(tmp_path, kind):
    stems = [
        os.fsdecode(b"caf\xe9"),
        os.fsdecode(b"caf\xe8"),
        "a\x1b\nb",
        "\uffff",
        "\ufeffa",
        " . a",
        "猫" * 83,
        "test",
    ]
    source = odd_dataset(tmp_path / "set", stems, "cat")
    split = open_dataset(convert(source, tmp_path / "out", kind)).split("train")
    assert sorted((each.image.max(), len(each.annotation.boxes)) for each in split) == [(i, 1) for i in range(8)]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_copy_inside_the_dataset_is_no_part_of_it(tmp_path, kind):
    source = odd_dataset(tmp_path / "set", ["a"], "cat")
    copy = convert(source, source / "copies/one", kind)
    dataset = open_dataset(source)
    assert dataset.kind == "YOLO txt" and [x.name for x in dataset.split("train").annotations] == [f"{source}/a.png"]
    assert len(open_dataset(copy).split("train")) == len(open_dataset(copy.parent).split("train")) == 1


@pytest.mark.parametrize("kind", FORMATS)
def test_a_class_opens_again_or_is_refused(tmp_path, capsys, kind):
    source = odd_dataset(tmp_path / "set", ["a"], "a\x1bb")
    if kind == "voc":
        assert main(["convert", "--data", str(source), "--out", str(tmp_path / "out"), "--format", kind]) == 1
        assert "can't hold. Rename it" in capsys.readouterr().err and not (tmp_path / "out").exists()
    else:
        assert open_dataset(convert(source, tmp_path / "out", kind)).classes == ("a\x1bb",)


@pytest.mark.parametrize("kind", FORMATS)
def test_boxes_made_on_stored_pixels_stay_on_their_object(tmp_path, kind):
    pixels, exif, encoded = np.zeros((20, 40, 3), np.uint8), Image.Exif(), io.BytesIO()
    pixels[2:8, 4:20], exif[ExifTags.Base.Orientation] = 255, 6
    Image.fromarray(pixels).save(encoded, "PNG", exif=exif)
    for folder in ("a", "b"):  # with one name
        (tmp_path / "set" / folder).mkdir(parents=True)
        (tmp_path / "set" / folder / "classes.png").write_bytes(encoded.getvalue())
        (tmp_path / "set" / folder / "classes.xml").write_text(
            "<annotation><size><width>40</width><height>20</height></size><object><name>a</name><bndbox>"
            "<xmin>4</xmin><ymin>2</ymin><xmax>20</xmax><ymax>8</ymax></bndbox></object></annotation>"
        )
    split = open_dataset(convert(tmp_path / "set", tmp_path / "out", kind)).split("train")
    for example in (split[0], split[1]):
        x1, y1, x2, y2 = (example.annotation.boxes[0] * (example.image.shape[1::-1] * 2)).round().astype(int)
        assert example.image[y1:y2, x1:x2].all() and (x2 - x1) * (y2 - y1) == 96
