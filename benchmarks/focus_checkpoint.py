"""Runs in the peer's environment: saves its YOLOv5s with random weights, and that model's raw outputs."""

from pathlib import Path

import numpy as np
import torch
import yolov5
from yolov5.models.yolo import Model

torch.manual_seed(0)
model = Model(str(Path(yolov5.__file__).parent / "models/yolov5s.yaml"), nc=3)
model.names = ["a", "b", "c"]
images = torch.rand(4, 3, 128, 160)
with torch.no_grad():
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.weight.uniform_(0.2, 0.8)
        norm.bias.normal_(0, 0.3)
        norm.momentum = 1.0  # real statistics keep the signal alive through all the layers
    model.train()(images)
    torch.save({"epoch": -1, "model": model.half()}, "random.pt")
    _, levels = model.float().eval()(images)
outputs = {f"level{index}": level.permute(0, 2, 3, 1, 4) for index, level in enumerate(levels)}
np.savez("outputs.npz", images=images.permute(0, 2, 3, 1), version=yolov5.__version__, **outputs)
