# YOLOv5n for your own data. The optimiser scales itself to the batch and to the run's length.
#   yolo-jax train --config yolov5n --data DATA --weights yolov5n.pt
model:
  family: yolov5
  depth: 0.33
  width: 0.25
