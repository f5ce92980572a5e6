# YOLOv5s for your own data.
#   yolo-jax train --config yolov5s --data DATA --weights yolov5s.pt
extends: yolov5n
model:
  depth: 0.33
  width: 0.5
