"""Darknet's files in yolo_jax and in OpenCV 4: whether a model trained here gives the same boxes."""

import argparse

import numpy as np
from contest import OURS, Program
from harness import SHARED, YOLO_JAX, run, scratch_folder
from peer import add_peers_flag, opencv_peer
from trials import BCCD, train_and_report


def describe_agreement(own_boxes: list, their_boxes: list) -> str:
    """Each of OpenCV's boxes is paired with our nearest one of its class."""
    gaps = []
    for ours, theirs in zip(own_boxes, their_boxes, strict=True):
        for row in theirs:
            differences = [np.abs(np.subtract(own, row)) for own in ours if own[5] == row[5]]
            gaps.append(min(([each[:4].max(), each[4]] for each in differences), default=[np.inf, np.inf]))
    paired = np.array([gap for gap in gaps if gap[0] < 1])
    return (
        f"{sum(map(len, own_boxes))} boxes and OpenCV's {len(gaps)}; {len(paired)} pairs, "
        f"within {paired[:, 0].max():.3f} px and {paired[:, 1].max():.4f} in score"
    )


def round_trip(opencv: Program) -> None:
    """The second model is new. NMS is at 0.4, where OpenCV's own [region] layer has it."""
    published = ["--weights", SHARED / "weights/yolov4-tiny.weights", "--epochs", 20]
    new = ["--epochs", 15, "--no-multi-scale"]
    for name, size, flags in [("yolov4-tiny", 320, published), ("yolov2-tiny-voc", 160, new)]:
        train_and_report(name, BCCD, [0], "--cfg", SHARED / f"darknet/{name}.cfg", *flags, size=size)
        run([*YOLO_JAX, "convert", "--weights", f"{name}, seed 0", "--out", f"{name}.weights"])
        given = {"weights": f"{name}.weights", "cfg": f"{name}.cfg", "folder": BCCD / "JPEGImages"}
        given |= {"image_size": size, "iou": 0.4}
        print(describe_agreement(OURS.answer("predict", **given, nms="plain"), opencv.answer("predict", **given)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peers_flag(parser)
    opencv = opencv_peer(parser.parse_args().peers)
    with scratch_folder():
        round_trip(opencv)


if __name__ == "__main__":
    main()
