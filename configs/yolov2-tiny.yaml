# YOLOv2-tiny for your own data.
#   yolo-jax train --config yolov2-tiny --data DATA
extends: yolov2
model:
  family: yolov2-tiny
augment:
  jitter: 0.2
