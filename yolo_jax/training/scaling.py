"""The one rule that turns a recipe's nominal values into those of this batch and this run's length."""

import dataclasses
import math
from typing import Any

from yolo_jax.config import Config

MIN_WARMUP_STEPS = 100
WARMUP_SHARE = 0.1  # of the run, at most
EMA_SHARE = 0.05
NORM_SHARE = 0.1
NORM_MEMORY = 1 / 0.03  # mini-batches: YOLOv5's momentum of 0.97


def resolve_auto(config: Config, steps_per_epoch: int, num_classes: int = 80) -> Config:
    """Fill in the `auto` settings that depend on the run. Values that are given stay as they are."""
    optimiser, nominal = config.optimiser, config.optimiser.nominal
    steps, ratio = config.epochs * steps_per_epoch, config.batch_size * config.accumulate / nominal.batch
    # Either way, rate × decay grows with the batch, so the weights forget as much per image.
    rate_factor, decay_factor = (ratio, 1.0) if optimiser.kind == "sgd" else (math.sqrt(ratio), math.sqrt(ratio))
    warmup = max(nominal.warmup_epochs * steps_per_epoch, MIN_WARMUP_STEPS) if nominal.warmup_epochs else 0
    optimiser = _fill(
        optimiser,
        rate=nominal.rate * rate_factor,
        decay=nominal.decay * decay_factor,
        clip=nominal.clip / ratio,
        warmup_steps=round(min(warmup, WARMUP_SHARE * steps)),
        ema_decay=_decay_over(min(nominal.ema_updates / ratio, EMA_SHARE * steps)),
    )
    norm = _fill(config.norm, momentum=_decay_over(min(NORM_MEMORY, NORM_SHARE * steps * config.accumulate)))
    # The loss scales the class term by classes / 80, which leaves a few classes all but unlearned in a short run.
    loss = _fill(config.loss, class_gain=0.5 * math.sqrt(max(80 / num_classes, 1)))
    return dataclasses.replace(config, optimiser=optimiser, norm=norm, loss=loss)


def describe_scaling(config: Config, steps: int) -> str:
    optimiser, nominal = config.optimiser, config.optimiser.nominal
    return (
        f"{optimiser.kind}, scaled from rate {nominal.rate:g} at {nominal.batch} images to {steps} updates of "
        f"{config.batch_size * config.accumulate}: rate {optimiser.rate:.3g}, decay {optimiser.decay:.3g}, "
        f"clip {optimiser.clip:.3g}, warm-up {optimiser.warmup_steps} updates, EMA {optimiser.ema_decay:.5g}, "
        f"norm momentum {config.norm.momentum:.3g}, class gain {config.loss.class_gain:.3g}."
    )


def _fill(settings: Any, **values: float) -> Any:
    return dataclasses.replace(
        settings, **{name: value for name, value in values.items() if getattr(settings, name) == "auto"}
    )


def _decay_over(updates: float) -> float:
    """The decay of a moving average that looks back over this many updates."""
    return 1 - 1 / max(updates, 1)
