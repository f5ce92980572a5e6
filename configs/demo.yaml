# A small model on generated shapes.
#   yolo-jax train
extends: yolov5n
image_size: 96
epochs: 25
model:
  width: 0.125
augment:
  scale: 0.25
