# YOLOv5s as it was in releases 4.0 and 5.0, with Focus, and SPP inside the backbone.
#   yolo-jax train --config yolov5s-focus --data DATA
extends: yolov5s
model:
  backbone: cspdarknet-spp
  focus: true
