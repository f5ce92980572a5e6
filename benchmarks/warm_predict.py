"""Time one program's Python interface from files to detections, after a first pass. Prints JSON.

Runs in either environment: warm_predict.py ours|peer WEIGHTS FOLDER SIZE
"""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

program, weights, folder, size = sys.argv[1:]
paths = sorted(map(str, Path(folder).iterdir()))

if program == "ours":
    import yolo_jax

    detector, library = yolo_jax.load(weights, image_size=int(size)), "jax"

    def count_boxes() -> int:
        return sum(len(found.boxes) for found in detector.predict(paths))
else:
    import yolov5

    model, library = yolov5.load(weights), "torch"

    def count_boxes() -> int:
        return sum(len(model(path, size=int(size)).xyxy[0]) for path in paths)


count_boxes()
began = time.perf_counter()
boxes = count_boxes()
milliseconds = 1000 * (time.perf_counter() - began) / len(paths)
print(json.dumps({"milliseconds": milliseconds, "boxes": boxes, "library": f"{library} {version(library)}"}))
