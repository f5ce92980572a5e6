# Darknet-19, fine-tuned on ImageNet at 448 px: the second stage of YOLOv2's paper.
#   yolo-jax train --config darknet19-448-imagenet --weights runs/darknet19 --out runs/darknet19-448
# Published by Redmon and Farhadi, and not reproduced here: top-1 76.5, top-5 93.3.
extends: darknet19-imagenet
image_size: 448
epochs: 10
augment:
  zoom: 1.14
optimiser:
  nominal: {rate: 0.001}
