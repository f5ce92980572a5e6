# YOLOv5x as it was in releases 4.0 and 5.0, with Focus, and SPP inside the backbone.
#   yolo-jax train --config yolov5x-focus --data DATA
extends: yolov5x
model:
  backbone: cspdarknet-spp
  focus: true
