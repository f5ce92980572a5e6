# YOLOv4-tiny for your own data.
#   yolo-jax train --config yolov4-tiny --data DATA --weights yolov4-tiny.weights
extends: yolov4
image_size: 416
model:
  family: yolov4-tiny
loss:
  anchor_iou: 1
augment:
  mosaic: 0
  zoom: 1.5
