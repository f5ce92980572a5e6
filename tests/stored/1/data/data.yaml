train: images/train
val: images/val
names: [rectangle, ellipse, triangle]
