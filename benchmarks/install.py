"""Install the committed project outside the checkout, as a user would, and time the demo there."""

import argparse
import subprocess
import sys

from harness import ROOT, describe_machine, read_log, run, scratch_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["wheel", "git"])
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    arguments = parser.parse_args()
    with scratch_folder() as scratch:
        subprocess.run([arguments.python, "-m", "venv", "venv"], check=True)
        pip, package = [scratch / "venv/bin/pip", "--quiet"], f"git+{ROOT.as_uri()}"
        if arguments.source == "wheel":
            subprocess.run([*pip, "wheel", "--no-deps", package], check=True)
            package = str(next(scratch.glob("*.whl")))
        subprocess.run([*pip, "install", package], check=True)

        seconds, _ = run([scratch / "venv/bin/yolo-jax", "train", "--out", "demo"])
        best = max(read_log(scratch / "demo"), key=lambda line: line["fitness"])
        _, versions = run(
            [scratch / "venv/bin/python", "-c", "import sys, jax; print(sys.version.split()[0], jax.__version__)"]
        )
    python, jax = versions.split()
    print(f"From {arguments.source}, Python {python}, jax {jax}, {describe_machine()}:")
    print(f"the demo takes {seconds:.0f} s, and reaches AP50 {best['ap50']:.3f} and AP {best['ap']:.3f}.")


if __name__ == "__main__":
    main()
