# YOLOv4 for your own data, with its paper's techniques all on. No cfg that Darknet ships has CmBN, SAT or DropBlock.
#   yolo-jax train --config yolov4-paper --data DATA
extends: yolov4  # Mish in the backbone, and leaky after it
batch_size: 16
accumulate: 4
model:
  dropblock: 0.1
  nms: diou
norm:
  kind: cmbn
loss:
  box: ciou
augment:
  mosaic: 0.5
  sat: 0.5
