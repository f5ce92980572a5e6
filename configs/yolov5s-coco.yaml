# YOLOv5s on COCO from scratch.
#   yolo-jax train --config yolov5s-coco
# Published by Ultralytics, and not reproduced here: AP 37.4 on val2017.
extends: yolov5n-coco
model:
  depth: 0.33
  width: 0.5
