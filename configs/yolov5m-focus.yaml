# YOLOv5m as it was in releases 4.0 and 5.0, with Focus, and SPP inside the backbone.
#   yolo-jax train --config yolov5m-focus --data DATA
extends: yolov5m
model:
  backbone: cspdarknet-spp
  focus: true
