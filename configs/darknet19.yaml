# YOLOv2's first stage, for your own data: Darknet-19 as a classifier at 224 px.
#   yolo-jax train --config darknet19 --data CLASSES --out runs/darknet19
extends: yolov2
task: classification
image_size: 224
augment:
  zoom: 2
  aspect: 1.33
  rotate: 7
  saturation: 0.33
  value: 0.33
