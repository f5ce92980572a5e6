"""Whether a .pt of YOLOv5 4.0 or 5.0 gives the same outputs here as in the release that saved it."""

import argparse
import subprocess

import numpy as np
from harness import ROOT, run, scratch_folder
from peer import add_peers_flag, yolov5_peer

from yolo_jax.models import build_model
from yolo_jax.weights import read_weights

RELEASES = ("4.0.14", "5.0.10")  # of the package `yolov5`
TOLERANCE = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peers_flag(parser)
    peer = parser.parse_args().peers
    with scratch_folder() as scratch:
        python = yolov5_peer(peer, scratch).python
        for release in RELEASES:
            install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", release, f"yolov5=={release}"]
            subprocess.run([python, *install], check=True)
            run(["env", f"PYTHONPATH={release}", python, ROOT / "benchmarks/focus_checkpoint.py"])
            expected, weights = np.load("outputs.npz"), read_weights("random.pt")
            levels = build_model(weights.spec).apply(weights.variables, expected["images"], train=False)
            errors = [np.abs(level.raw - expected[f"level{index}"]).max() for index, level in enumerate(levels)]
            size = expected["level0"].std(axis=(0, 1, 2)).mean()
            print(f"{expected['version']}: the outputs vary by {size:.2f}, and differ by at most {max(errors):.1e}")
            assert max(errors) < TOLERANCE


if __name__ == "__main__":
    main()
