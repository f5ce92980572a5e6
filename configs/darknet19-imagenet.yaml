# Darknet-19 on ImageNet at 224 px: the first stage of YOLOv2's paper. Prepare TFDS's imagenet2012 first.
#   yolo-jax train --config darknet19-imagenet --out runs/darknet19
# Published by Redmon and Farhadi, and not reproduced here: top-1 72.9, top-5 91.2.
extends: darknet19
data: imagenet2012
epochs: 160
batch_size: 128
norm:
  momentum: 0.99
optimiser:
  kind: darknet
  schedule: poly
  final_rate: 0
  ema_decay: 0
  nominal: {batch: 128, rate: 0.1, warmup_epochs: 0}
