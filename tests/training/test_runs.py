import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jobs import log_of as log
from jobs import saved_steps, stopping_after
from samples import assert_close, random_weights, three_convs

import yolo_jax
from yolo_jax.data.shapes import generate_shapes
from yolo_jax.errors import UserError
from yolo_jax.losses import Term, Yolov5Loss, assign_by_side_ratio, giou_loss
from yolo_jax.models import build_model
from yolo_jax.training.identity import identify_part
from yolo_jax.training.start import first_variables
from yolo_jax.weights import read_weights, save_model


def config_for(shapes, out, **more):
    return yolo_jax.load_config(
        "yolov5n", {"image_size": 64, "epochs": 4, "batch_size": 11} | more, data=shapes, out=out
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    yolo_jax.train(config_for(shapes, folder), model=three_convs)
    return folder


def test_the_folder_holds_the_resolved_config_and_the_later_best_model(finished):
    assert {"curves.png", "batch.jpg", "predictions.jpg"} < {path.name for path in finished.iterdir()}
    assert yolo_jax.load_config(finished / "config.yaml").optimiser.rate == pytest.approx(0.004 * (11 / 64) ** 0.5)
    assert [(line["step"], line["epoch"]) for line in log(finished)] == [(3, 1), (6, 2), (9, 3), (12, 4)]
    best = max(reversed(log(finished)), key=lambda line: line["fitness"])
    again = yolo_jax.train(
        dataclasses.replace(yolo_jax.load_config(finished / "config.yaml"), out=str(finished)), model=three_convs
    )
    assert again.best["epoch"] == best["epoch"] and len(log(finished)) == 4


@pytest.mark.parametrize("step", [4, 12])
def test_a_run_that_is_stopped_at_any_update_equals_an_unbroken_one(shapes, finished, tmp_path, step):
    with stopping_after(step):
        yolo_jax.train(config_for(shapes, tmp_path), model=three_convs)
    assert saved_steps(tmp_path)[-1] == step and len(log(tmp_path)) == (step - 1) // 3
    yolo_jax.train(config_for(shapes, tmp_path), model=three_convs)
    assert log(tmp_path) == log(finished) and len(list((tmp_path / "checkpoints").glob("*12"))) == 1 + (step == 12)
    assert_close(read_weights(tmp_path).variables, read_weights(finished).variables, 0)


def test_a_different_run_is_refused_and_nothing_is_touched(shapes, finished, tmp_path):
    before = contents(finished)
    with pytest.raises(UserError, match=r"augment\.flip was 0\.5, and is now 0\.0"):
        yolo_jax.train(config_for(shapes, finished, **{"augment.flip": 0}), model=three_convs)
    with pytest.raises(UserError, match=r"model= was three_convs \(\w+\), and is now None"):
        yolo_jax.train(config_for(shapes, finished))
    assert contents(finished) == before

    (tmp_path / "best.npz").write_text("someone's model")
    with pytest.raises(UserError, match=r"best\.npz exists"):
        yolo_jax.train(config_for(shapes, tmp_path))


def test_a_model_of_the_users_own_opens_only_with_their_builder(finished):
    with pytest.raises(UserError, match="model=three_convs"):
        yolo_jax.load(finished)
    assert yolo_jax.load(finished, model=three_convs).classes == ("rectangle", "ellipse", "triangle")


def test_a_loss_that_is_not_finite_stops_the_run_and_is_named(shapes, tmp_path):
    def broken(levels, truths):
        total = jnp.nan if len(truths.valid) > 2 else 0.0  # so that it passes the check before training
        return {**Yolov5Loss()(levels, truths), "mine": Term(jnp.array(total), jnp.array(1.0))}

    with pytest.raises(UserError, match="step 10: the mine term was not finite"):
        yolo_jax.train(config_for(shapes, tmp_path), model=three_convs, loss=broken)
    assert [line["skipped"] for line in log(tmp_path)] == [3, 3, 3]


def test_fine_tuning_keeps_the_rows_of_classes_whose_names_match():
    old = random_weights(["cat", "sofa", "dog"], three_convs)
    spec = dataclasses.replace(old.spec, classes=("couch", "bird", "cat", "fish"))
    model, image = build_model(spec, three_convs), np.random.default_rng(0).random((1, 64, 64, 3))
    before = build_model(old.spec, three_convs).apply(old.variables, image, train=False)
    for was, now in zip(before, model.apply(first_variables(model, spec, old, 0), image, train=False), strict=True):
        assert_close(now.raw[..., [0, 1, 2, 3, 4, 5, 7]], was.raw[..., [0, 1, 2, 3, 4, 6, 5]], 1e-6)
        assert now.raw[..., [6, 8]].mean() == pytest.approx(np.log(0.6 / 3), abs=0.4)


def test_weights_of_another_size_are_refused_before_the_run_exists(shapes, tmp_path):
    save_model(tmp_path / "tiny.npz", random_weights())
    with pytest.raises(UserError, match=r"tiny\.npz doesn't fit .*--model.width 0\.0625"):
        yolo_jax.train(config_for(shapes, tmp_path / "run", weights=tmp_path / "tiny.npz"))
    assert not (tmp_path / "run").exists()


def test_unreadable_images_are_all_named_at_the_start_and_mending_them_frees_the_folder(tmp_path):
    for index in range(6):
        (tmp_path / f"{index}.png").write_bytes(generate_shapes(1, index).read_image(0) if index > 2 else b"none")
        (tmp_path / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(UserError, match="not a readable image") as error:
        yolo_jax.train(config_for(tmp_path, tmp_path / ".run"), model=three_convs)
    assert all(f"{index}.png" in str(error.value) for index in range(3))
    (tmp_path / "0.png").unlink()
    with pytest.raises(UserError, match=r"^(.*[12]\.png: not a readable image.*\n?){2}$"):
        yolo_jax.train(config_for(tmp_path, tmp_path / ".run"), model=three_convs)


def test_parts_and_data_that_differ_are_told_apart():
    def scaled(factor):
        return lambda predicted, target: factor * giou_loss(predicted, target)

    def parts():
        boxes = [scaled(1), scaled(2), lambda a, b: abs(a - b).sum(-1), lambda a, b: abs(a - b).max(-1), giou_loss]
        assigners = [partial(assign_by_side_ratio, limit=limit) for limit in (2, 8)]
        return [*boxes, *assigners, *map(Yolov5Loss, boxes), Yolov5Loss(giou_loss, box_gain=1.0)]

    assert list(map(identify_part, parts())) == list(map(identify_part, parts()))
    assert len(set(map(identify_part, parts()))) == len(parts())
    split = generate_shapes(3, 0)
    assert split.identity() != dataclasses.replace(split, read_image=generate_shapes(3, 1).read_image).identity()
