import sys

from yolo_jax.cli import main

sys.exit(main())
