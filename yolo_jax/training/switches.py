"""The techniques that a run has turned on. A setting that would do nothing is refused, with the reason."""

from operator import attrgetter

from yolo_jax.config import LOSS_PARTS, Config, is_plugin
from yolo_jax.errors import UserError
from yolo_jax.models import ModelSpec
from yolo_jax.recipes import as_flag

_BACKBONE, _AFTER_IT = ("model.backbone", "model.focus"), ("model.pyramid", "model.neck", "model.head")


def check_early_end(config: Config) -> None:
    if config.augment.mosaic_off_epochs >= config.epochs:
        raise UserError(
            f"--augment.mosaic-off-epochs {config.augment.mosaic_off_epochs} is the whole run of {config.epochs} "
            "epochs. Lower it, or use --augment.mosaic 0."
        )


def check_switches(config: Config, *, from_cfg: bool) -> None:
    """`config` is as the user gave it, with its `auto`s."""
    norm, model, augment = config.norm, config.model, config.augment.for_task(config.task)

    def refuse_if(idle: object, reason: str, *names: str) -> None:
        for name in names:
            if idle and (value := attrgetter(name)(config)) != (default := attrgetter(name)(Config())):
                raise UserError(f"{as_flag(name, value)} would do nothing: {reason}, or use {as_flag(name, default)}.")

    refuse_if(
        norm.kind == "cmbn" and config.accumulate == 1,
        "CmBN pools the mini-batches of an update, and there is only one. Add --accumulate 4",
        "norm.kind",
    )
    refuse_if(norm.kind != "cbn", "it is CBN's. Add --norm.kind cbn", "norm.window", "norm.burn_in")
    refuse_if(norm.window == 1, "CBN over one mini-batch is plain BN. Make it 2 or more", "norm.window")
    for switch, name in {
        "model.dropblock": "model.dropblock_size",
        "augment.mixup": "augment.mixup_alpha",
        "augment.cutout": "augment.cutout_size",
        "augment.sat": "augment.sat_strength",
    }.items():
        refuse_if(not attrgetter(switch)(config), f"--{switch} is 0. Raise that", name)
    mixes = augment.mosaic or augment.mixup or augment.cutmix
    ends = "augment.mosaic_off_epochs", "augment.mosaic_until"
    refuse_if(not mixes, "Mosaic, MixUp and CutMix are all off. Turn one on", *ends)
    if augment.mosaic_off_epochs >= config.epochs:
        raise UserError(
            f"--augment.mosaic-off-epochs {augment.mosaic_off_epochs} is the whole run of {config.epochs} epochs. "
            "Lower it, or use --augment.mosaic 0."
        )
    refuse_if(not augment.mosaic_until, "--augment.mosaic-until is 0. Raise that", "augment.mixup", "augment.cutmix")
    refuse_if(from_cfg, "the cfg gives the layers. Edit it, or name a recipe as --cfg", *_BACKBONE, *_AFTER_IT)
    refuse_if(config.task == "classification", "a classifier has only a backbone. Change the task", *_AFTER_IT)
    refuse_if(
        model.backbone == "cspdarknet-spp" and model.pyramid == "none",
        "this backbone has SPP inside it. Choose --model.backbone cspdarknet",
        "model.pyramid",
    )
    # A resolved recipe names a built-in loss and box loss, whatever its task.
    own = [role for role in LOSS_PARTS if role not in ("kind", "box") or is_plugin(getattr(config.loss, role))]
    of_detectors = (f"loss.{name}" for name in (*own, "settings"))
    refuse_if(config.task == "classification", "it is for detection. Change the task", *of_detectors)


def check_model_switches(spec: ModelSpec) -> None:
    if (exponent := spec.architecture.diou_exponent) != "auto" and spec.own_nms["nms"] != "diou":
        raise UserError(
            f"--model.diou-exponent {exponent} would do nothing: it is DIoU-NMS's. Add --model.nms diou, or use "
            "--model.diou-exponent auto."
        )


def describe_switches(config: Config) -> str | None:
    """Of a resolved config: those that are off by default."""
    norm, model, augment = config.norm, config.model, config.augment
    described = [
        norm.kind == "cmbn" and f"CmBN over {config.accumulate} mini-batches",
        norm.kind == "cbn" and f"CBN over {norm.window} mini-batches, after {norm.burn_in:.0%} of the run",
        config.freeze != "none" and f"a frozen {config.freeze}",
        config.patience and f"a stop after {config.patience} epochs with no gain",
        model.dropblock and f"DropBlock rising to {model.dropblock:g}",
        *(
            (rate := getattr(augment, name.lower())) and f"{name} at {rate:g}"
            for name in ("SAT", "MixUp", "CutMix", "Cutout")
        ),
        augment.mosaic_until < 1 and f"no mixing of images after {augment.mosaic_until:.0%} of the run",
        augment.mosaic_off_epochs and f"no mixing of images in the last {augment.mosaic_off_epochs} epochs",
    ]
    return f"Also on: {'; '.join(map(str, filter(None, described)))}." if any(described) else None
