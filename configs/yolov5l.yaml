# YOLOv5l for your own data.
#   yolo-jax train --config yolov5l --data DATA --weights yolov5l.pt
extends: yolov5n
model:
  depth: 1.0
  width: 1.0
