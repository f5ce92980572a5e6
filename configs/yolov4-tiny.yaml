# YOLOv4-tiny for your own data.
#   yolo-jax train --config yolov4-tiny --data DATA --weights yolov4-tiny.weights
extends: yolov4
image_size: 416
model:
  family: yolov4-tiny
