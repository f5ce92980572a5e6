import cv2
import numpy as np
import pytest

from yolo_jax.data.sources import open_classified, open_dataset
from yolo_jax.errors import UserError

ROW = "0 0.5 0.5 0.2 0.2\n"
XML = "<annotation><object><name>cat</name><bndbox><xmin>1</xmin></bndbox></object></annotation>"


def write(root, images, others=None):
    """Each image's grey is its position in `images`. A name that ends in a slash is an empty folder."""
    greys = {name: cv2.imencode(".png", np.full((2, 3), i, np.uint8))[1].tobytes() for i, name in enumerate(images)}
    for name, content in (greys | {name: text.encode() for name, text in (others or {}).items()}).items():
        (root / name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            (root / name).write_bytes(content)
    return root


def contents(split):
    """Each image's grey, and its class."""
    return [(int(example.image.max()), split.classes[example.annotation.labels.item()]) for example in split]


def test_a_folder_per_class(tmp_path):
    dataset = open_classified(write(tmp_path, ["dog/1.jpg", "cat/1.JPG", "cat/indoors/sofa/1.png"]))
    split = dataset.split("train")
    assert (dataset.classes, dataset.split_names) == (("cat", "dog"), ("train",))
    assert contents(split) == [(1, "cat"), (2, "cat"), (0, "dog")]
    first, second, third = split.annotations
    assert (first.boxes.tolist(), first.crowd.tolist(), first.difficult.tolist()) == ([[0, 0, 1, 1]], [False], [False])
    assert (first.boxes.dtype, first.labels.dtype) == (np.float32, np.int32)
    assert first.boxes is third.boxes and first.labels is second.labels and not first.boxes.flags.writeable


def test_splits_number_their_classes_alike(tmp_path, caplog):
    images = ["Train/b/1.jpg", "Train/c/1.jpg", "valid/c/1.jpg", "test/a/1.jpg", "test/b/1.jpg", "samples/1.jpg"]
    dataset = open_classified(write(tmp_path, images))
    train, validation = dataset.for_training()
    assert dataset.classes == ("a", "b", "c")
    assert (contents(train), contents(validation)) == ([(0, "b"), (1, "c")], [(2, "c")])
    assert contents(dataset.for_evaluation("test")) == [(3, "a"), (4, "b")]
    assert f"1 × image in no split's folder, left out; the first is {tmp_path}/samples/1.jpg" in caplog.text
    assert "1 × class that only another split has images of; the first is 'a'" in caplog.text


def test_clutter_is_no_class_and_is_counted(tmp_path):
    images = [
        "cat/1.jpg",
        "dog/1.jpg",
        ".cache/1.jpg",
        "__MACOSX/cat/1.jpg",
        "cat/._1.jpg",
        "cow/",
        "x.jpg",
        "dog/2.psd",
    ]
    others = {"cat/1.txt": "2 cats on a mat", "cat/1.xml": "<camera/>", "info.json": "{}", "README": ""}
    split = open_classified(write(tmp_path, images, others)).split("train")
    assert split.classes == ("cat", "dog") and contents(split) == [(0, "cat"), (1, "dog")]
    assert [(problem.kind, problem.place) for problem in split.problems] == [
        ("file of a kind that is not read, left out", f"{tmp_path}/dog/2.psd"),
        ("folder with no images, left out", f"{tmp_path}/cow"),
        ("image in no class folder, left out", f"{tmp_path}/x.jpg"),
    ]


@pytest.mark.parametrize(
    ("images", "classes"),
    [
        (["car/1.jpg", "train/1.jpg"], ("car", "train")),
        (["bus/1.jpg", "car/1.jpg", "test/1.jpg", "train/1.jpg"], ("bus", "car", "test", "train")),
        (["car/van/1.jpg", "train/steam/1.jpg", "train/diesel/1.jpg"], ("car", "train")),
        (["freight_train/1.jpg", "steam_train/1.jpg"], ("freight_train", "steam_train")),
        (["freight_train/red/1.jpg", "test_tube/red/1.jpg"], ("freight_train", "test_tube")),
        (["test_1/a/1.jpg", "test_2/a/1.jpg"], ("test_1", "test_2")),
        (["train/car/1.jpg", "train/train/1.jpg", "val/train/1.jpg"], ("car", "train")),
        (["train/train/cat/1.jpg", "train/train/dog/1.jpg", "val/val/cat/1.jpg"], ("cat", "dog")),
        (["train/cat/images/1.jpg", "train/dog/images/1.jpg"], ("cat", "dog")),
    ],
)
def test_train_is_a_class_or_a_split(tmp_path, images, classes):
    dataset = open_classified(write(tmp_path, images))
    assert dataset.classes == classes
    assert sum(len(dataset.split(name)) for name in dataset.split_names) == len(images)


@pytest.mark.parametrize("image", ["test/1.jpg", "test/unknown/1.jpg", "test/images/1.jpg", "test/test/1.jpg"])
def test_an_unlabelled_split_is_refused_only_when_asked_for(tmp_path, image):
    dataset = open_classified(write(tmp_path, [f"train/{name}/{i}.jpg" for name in "ab" for i in range(10)] + [image]))
    assert dataset.classes == ("a", "b") and list(map(len, dataset.for_training())) == [18, 2]
    with pytest.raises(UserError, match="test: its images have no labels"):
        dataset.for_evaluation("test")


@pytest.mark.parametrize(
    ("images", "others", "message"),
    [
        ([], {}, "holds no images"),
        (["1.jpg", "2.jpg"], {}, "its 2 images are in no class folder"),
        (["train/1.jpg", "val/1.jpg"], {}, "train: its 1 images are in no class folder"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/1.jpg"], {}, "val: its images have no labels.*move this folder"),
        (["cat/1.jpg", "cat/2.jpg", "dog/"], {}, "'cat' is the only class"),
        (["pets/cat/1.jpg", "pets/dog/1.jpg"], {}, "give .*/pets as the dataset"),
        (["train_set/1.jpg", "test_set/1.jpg"], {}, "test_set, train_set look like splits"),
        (["train/a/1.jpg", "train/b/1.jpg", "eval/a/1.jpg"], {}, "train could be a split or a class"),
        (["images/1.jpg", "masks/1.png"], {}, "images is not named like a class"),
        (["images/1.jpg"], {"labels/1.txt": ROW}, "detection dataset, as .*labels/1.txt holds boxes"),
        (["day/1.jpg", "night/2.jpg"], {"day/1.txt": "", "night/2.txt": ROW}, "2.txt holds boxes"),
        (["JPEGImages/1.jpg", "SegmentationClass/1.png"], {"Annotations/1.xml": XML}, "1.xml holds boxes"),
        (["a/1.jpg", "b/2.jpg"], {"annotations/all.json": '{"annotations": [{"bbox": []}]}'}, "all.json holds boxes"),
    ],
)
def test_refusals(tmp_path, images, others, message):
    with pytest.raises(UserError, match=message):
        open_classified(write(tmp_path, images, others)).for_training()


@pytest.mark.parametrize("name", ["bccd", "coco_val150", "coco_val150/annotations/instances_val2017.json"])
def test_real_detection_data_is_refused(shared, name):
    with pytest.raises(UserError, match=r"looks like a detection dataset.*--task detection"):
        open_classified(shared / "data" / name)


@pytest.mark.parametrize("split", ["", "train/"])
def test_detection_names_the_other_task(tmp_path, split):
    write(tmp_path, [f"{split}cat/1.jpg", f"{split}dog/2.jpg"], {"README.txt": "Pets"})
    with pytest.raises(UserError, match=r"looks like a classification dataset.*--task classification"):
        open_dataset(tmp_path)
    write(tmp_path, [], {f"{split}cat/1.txt": ROW})
    assert [len(annotation.boxes) for annotation in open_dataset(tmp_path).split("train").annotations] == [1, 0]


def test_an_image_in_both_splits_is_left_out_of_training(tmp_path):
    write(tmp_path, [f"train/{name}/{i}.jpg" for name in "abc" for i in range(2)] + ["val/a/0.jpg", "val/b/1.jpg"])
    (tmp_path / "val/b/1.jpg").write_bytes((tmp_path / "train/b/1.jpg").read_bytes())
    train, validation = open_classified(tmp_path).for_training()
    assert [grey for grey, _ in contents(train)] == [0, 1, 2, 4, 5] and contents(validation) == [(6, "a"), (3, "b")]
