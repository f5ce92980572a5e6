"""The DIoU paper's simulation in full, and a study of box losses and SimOTA. The study takes about an hour."""

import argparse
from pathlib import Path

from harness import WEIGHTS, YOLO_JAX, describe_machine, run, scratch_folder
from trials import BCCD

VARIANTS = [*(f"loss.box={name}" for name in ("smooth-l1", "iou", "giou", "diou")), "loss.assigner=simota"]
STUDY = ["--data", BCCD, "--weights", WEIGHTS, "--image-size", 256, "--epochs", 20, "--validate-every", 4]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=["simulation", "study"], default=["simulation", "study"])
    parser.add_argument("--out", type=Path, help="keeps the study's runs, so that it can be resumed")
    arguments = parser.parse_args()
    out = arguments.out.absolute() if arguments.out else "study"
    print(describe_machine())
    with scratch_folder():
        if "simulation" in arguments.cases:
            print(run([*YOLO_JAX, "simulate"])[1], flush=True)
        if "study" in arguments.cases:
            variants = [word for variant in VARIANTS for word in ("--variant", variant)]
            print(run([*YOLO_JAX, "compare", *STUDY, *variants, "--out", out])[1])


if __name__ == "__main__":
    main()
