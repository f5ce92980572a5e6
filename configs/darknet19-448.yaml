# YOLOv2's second stage, for your own data: the classifier, fine-tuned at 448 px.
#   yolo-jax train --config darknet19-448 --data CLASSES --weights runs/darknet19 --out runs/darknet19-448
extends: darknet19
image_size: 448
epochs: 10
augment:
  zoom: 1.14
