"""Peers from PyPI, each in an environment of its own. `yolov5` is only ever run, as a black box."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
from harness import ROOT, Command

REQUIREMENTS = ["yolov5==7.0.14", "huggingface-hub<0.25", "setuptools<80", "numpy<2.4"]


def add_peer_flag(parser: argparse.ArgumentParser, folder: str = "yolov5") -> None:
    parser.add_argument(
        "--peer",
        type=lambda text: Path(text).absolute(),
        default=ROOT / "benchmarks/.peer" / folder,
        help="the peer's virtual environment; made if it is absent",
    )


def install(environment: Path, requirements: list[str], module: str) -> Path:
    """Unless `module` is there already. Gives the environment's Python."""
    if not any(environment.glob(f"lib/*/site-packages/{module}")):
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *requirements], check=True)
    return environment / "bin/python"


def prepare_peer(environment: Path, scratch: Path) -> Path:
    """Install `yolov5` if need be, and turn off its calls to the network. Gives its Python."""
    python = install(environment, REQUIREMENTS, "yolov5")
    # It downloads this font unless it finds one, and its checkpoints are whole pickled modules.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), scratch / "Arial.ttf")
    os.environ.update(
        {
            "YOLOV5_CONFIG_DIR": str(scratch),
            "YOLOv5_AUTOINSTALL": "false",
            "HF_HUB_OFFLINE": "1",
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
        }
    )
    return python


def peer_training(python: Path, data: Path, weights: Path, epochs: int, out: Path) -> Command:
    """At 320 px and batch 16, and otherwise as shipped."""
    flags = ["--data", data, "--weights", weights, "--epochs", epochs, "--imgsz", 320, "--batch-size", 16]
    return [python, "-m", "yolov5.train", *flags, "--project", out.parent, "--name", out.name, "--noplots"]
