# YOLOv4 for your own data. The optimiser scales itself to the batch and to the run's length.
#   yolo-jax train --config yolov4 --data DATA --weights yolov4.weights
image_size: 512
model:
  family: yolov4
  depth: 1
  width: 1
norm:
  epsilon: 1.0e-5
augment:
  kind: yolov4
  mosaic: 0.5
  jitter: 0.3
  scale: 0
  translate: 0
  hue: 0.1
  saturation: 0.5
  value: 0.5
