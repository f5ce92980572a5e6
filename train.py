"""The same as `yolo-jax train`. With no arguments, it runs the demo."""

import sys

from yolo_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
