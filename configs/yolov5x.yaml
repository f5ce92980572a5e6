# YOLOv5x for your own data.
#   yolo-jax train --config yolov5x --data DATA --weights yolov5x.pt
extends: yolov5n
model:
  depth: 1.33
  width: 1.25
