import subprocess
import sys

import jax
import numpy as np
import pytest
from samples import assert_close

import yolo_jax
from yolo_jax.models import build_model
from yolo_jax.weights import read_weights

# cfg: (the recipe of our own model, floats in the file, trainable ones)
MODELS = {
    "yolov2": ("yolov2", 50_983_561, 50_962_889),
    "yolov2-voc": ("yolov2-voc", 50_676_061, 50_655_389),
    "yolov2-tiny": ("yolov2-tiny", 11_237_145, 11_232_057),
    "yolov2-tiny-voc": ("yolov2-tiny-voc", 15_867_885, 15_861_773),
    "darknet19": ("darknet19", 20_856_776, 20_842_376),
    "yolov4": ("yolov4", 64_429_405, 64_363_101),
    "yolov4-tiny": ("yolov4-tiny", 6_062_814, 6_056_606),
    "csdarknet53-omega": ("cspdarknet53-imagenet", 26_652_512 + 1_025_000, None),
    **dict.fromkeys(["yolo-fastest-1.1", "yolov3", "yolov3-tiny", "yolov4-csp"], (None, None, None)),
}


def size_of(tree):
    return sum(array.size for array in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", MODELS)
def test_the_cfg_and_our_own_model_give_darknets_outputs(shared, tmp_path, name):
    cfg, path, (recipe, floats, trainable) = (
        shared / f"darknet/{name}.cfg",
        shared / f"weights/{name}.weights",
        MODELS[name],
    )
    if seeded := not path.exists():
        path = tmp_path / "seeded.weights"
        subprocess.run([sys.executable, shared / "oracles/seeded_weights.py", cfg, path], check=True)
    oracle = np.load(shared / f"oracles/forward_{name}.npz")
    heads = sorted((oracle[key] for key in oracle if key.startswith("head")), key=lambda head: -head.size)

    levels = []
    for description in filter(None, [cfg, recipe]):
        spec, variables = read_weights(path, description)
        outputs = jax.jit(build_model(spec).apply, static_argnames="train")(
            variables, oracle["image"][None] / 255, train=False
        )
        raws = [level.raw for level in outputs] if spec.task == "detection" else [outputs]
        raws = map(jax.nn.sigmoid, raws) if name == "yolov4-csp" else raws
        assert_close([raw.reshape(head.shape) for raw, head in zip(raws, heads, strict=True)], heads)
        assert floats in (None, size_of(variables)) and trainable in (None, size_of(variables["params"]))
        levels.append(
            [
                (each.stride, each.box_decoder, each.softmax, each.anchors)
                for each in outputs
                if spec.task == "detection"
            ]
        )
    for by_cfg, ours in zip(*levels, strict=True) if recipe else ():
        assert by_cfg[:3] == ours[:3] and np.allclose(by_cfg[3], ours[3])
    if seeded:
        path.unlink()


@pytest.mark.parametrize("name", ["yolov4-tiny", "yolo-fastest-1.1"])
def test_detections_with_the_cfgs_own_nms_are_darknets(shared, name):
    oracle = np.load(shared / f"oracles/forward_{name}.npz")
    detector = yolo_jax.load(shared / f"weights/{name}.weights", cfg=shared / f"darknet/{name}.cfg", multi_label=True)
    boxes, scores, labels, valid = jax.device_get(detector.apply(oracle["image"]))
    expected = oracle["detections"][np.argsort(-oracle["detections"][:, 4])]
    assert_close([boxes[valid], scores[valid]], [expected[:, :4], expected[:, 4]])
    assert labels[valid].tolist() == expected[:, 5].tolist()
