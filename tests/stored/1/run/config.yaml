task: detection
data: data
data_dir: null
weights: null
cfg: small.cfg
names: null
out: null
epochs: 3
image_size: 64
resize: stretch
multi_scale: false
size_range: [0.75, 1.45]
batch_size: 2
accumulate: 1
seed: 0
precision: auto
validate_every: 1
patience: null
freeze: none
save_every: auto
save_seconds: 300.0
rematerialise: false
profile: false
diagnose: false
metric: coco
model:
  family: cfg
  depth: 1.0
  width: 1.0
  anchors:
  - - [8.0, 8.0]
    - [12.0, 16.0]
  - - [20.0, 20.0]
    - [30.0, 26.0]
  activation: auto
  halve_last: true
  backbone: auto
  focus: false
  pyramid: auto
  neck: auto
  head: auto
  dropblock: 0.0
  dropblock_size: 7
  nms: auto
  diou_exponent: auto
norm: {kind: cbn, epsilon: 1.0e-05, momentum: 0.0, window: 2, burn_in: 0.25}
loss:
  kind: yolov4
  box: wise-iou
  assigner: auto
  objectness: auto
  classes: auto
  settings: {}
  box_gain: auto
  objectness_gain: 1.0
  class_gain: 1.0
  label_smoothing: 0.0
  anchor_ratio: 4.0
  anchor_iou: 1.0
  ignore_iou: 0.7
  box_update: gradient
  size_limit: 4.0
  max_delta: 5.0
  object_weight: 5.0
  rescore: true
  prior_images: 0
augment: {kind: yolov4, mosaic: 0.0, mixup: 0.0, mixup_alpha: auto, cutmix: 0.0, mosaic_until: 1.0,
  mosaic_off_epochs: 0, fresh_partners: false, cutout: 0.0, cutout_size: 0.5, sat: 0.0,
  sat_strength: 0.005, jitter: 0.3, zoom: 1.5, aspect: 1.0, scale: 0.0, translate: 0.0,
  rotate: 0.0, shear: 0.0, flip: 0.5, flip_vertical: 0.0, hue: 0.1, saturation: 0.5,
  value: 0.5}
optimiser:
  kind: adamw
  momentum: 0.9
  schedule: linear
  final_rate: 0.01
  drops: [0.8, 0.9]
  nominal: {batch: 64, rate: 0.004, decay: 0.02, clip: 10.0, warmup_epochs: 3.0, ema_updates: 10000}
  rate: 0.0007071067811865476
  body_rate: 1.0
  decay: 0.003535533905932738
  clip: 320.0
  warmup_steps: 1
  ema_decay: 0.0
