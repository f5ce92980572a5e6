# YOLOv5m for your own data.
#   yolo-jax train --config yolov5m --data DATA --weights yolov5m.pt
extends: yolov5n
model:
  depth: 0.67
  width: 0.75
