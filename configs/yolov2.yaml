# YOLOv2 for your own data: the last of three stages, after darknet19 and darknet19-448.
#   yolo-jax train --config yolov2 --data DATA --weights runs/darknet19-448
image_size: 416
model:
  family: yolov2
  depth: 1
  width: 1
norm:
  epsilon: 1.0e-5
augment:
  kind: yolov2
  mosaic: 0
  jitter: 0.3
  scale: 0
  translate: 0
  hue: 0.1
  saturation: 0.5
  value: 0.5
