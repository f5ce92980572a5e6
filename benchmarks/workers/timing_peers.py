"""Times `ultralytics` and `yolov5` through their public entry points. On a GPU they compute in half precision.

Both train from a PyTorch DataLoader. Its iterator is where their epochs are timed, and where their step is parted
from their loader, so nothing here depends on their insides.
"""

import copy
import importlib.metadata
import itertools
import os
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from figures import (
    EPOCH,
    FIRST_EPOCH,
    LOADER,
    PREDICTION,
    STEP,
    UNTIMED_EPOCHS,
    finish,
    report,
    run_case,
    seconds_since_start,
    steady_rate,
)
from serving import photos

ON_GPU = torch.cuda.is_available()
TIMED_EPOCHS = 2
PREDICTION_BATCH = 32


def train(
    peer: str, model: str, settings: dict[str, Any], images: int, seconds: float, cached: bool, compiled: bool
) -> None:
    _watch_batches(images, lambda load: _timed_batches(load, peer, settings["batch_size"], images, seconds, compiled))
    given = {"data": settings["data"], "epochs": settings["epochs"], "imgsz": settings["image_size"]}
    given |= {"optimizer": "SGD", "project": Path(f"peer-{os.getpid()}").absolute()}
    given |= {"cache": "ram", "workers": len(os.sched_getaffinity(0))} if cached else {}
    if peer == "ultralytics":
        from ultralytics import YOLO

        given |= {"batch": settings["batch_size"], "plots": False, "compile": compiled, "deterministic": not cached}
        YOLO(f"{model}.yaml").train(**given)
    else:
        given |= {"batch-size": settings["batch_size"], "cfg": f"{model}.yaml", "weights": ""}
        sys.argv[1:] = ["--noplots", "--noautoanchor", *(f"--{name}={value}" for name, value in given.items())]
        runpy.run_module("yolov5.train", run_name="__main__")
    sys.exit("The peer's training ended before it had been timed.")


def predict(peer: str, weights: str, folder: str, size: int, seconds: float, compiled: bool) -> None:
    if peer == "ultralytics":
        from ultralytics import YOLO

        model = YOLO(weights)
        given = {"imgsz": size, "batch": PREDICTION_BATCH, "half": ON_GPU, "compile": compiled, "verbose": False}
        results = (each for _ in itertools.count() for each in model.predict(folder, stream=True, **given))
        found = (each.boxes.data.cpu() for each in results)
    else:
        import yolov5

        model, paths = yolov5.load(weights), photos(folder)
        if ON_GPU:
            model.half()
        calls = itertools.cycle(paths[at : at + PREDICTION_BATCH] for at in range(0, len(paths), PREDICTION_BATCH))
        found = (rows.cpu() for call in calls for rows in model(call, size=size).xyxy)
    next(found)
    precisions: list[str] = []
    _at_next_model_call(lambda module: precisions.append(_precision_of(module)))
    batches = (len(list(itertools.islice(found, PREDICTION_BATCH))) for _ in itertools.count())
    rate = steady_rate(batches, seconds)
    report(PREDICTION, rate, note=f"{Path(weights).name}; {_describe(peer, precisions)}", passed=_is_fair(precisions))


def _timed_batches(
    load: Callable[[], Any], peer: str, batch_size: int, images: int, seconds: float, compiled: bool
) -> Iterator[Any]:
    """Feeds the peer's own loop: whole epochs first, and then one batch again and again. It ends the process."""
    updates, ends, precisions = images // batch_size, [], []
    _at_next_model_call(lambda module: precisions.append(_precision_of(module)))
    if compiled and peer == "yolov5":  # It has no setting for this.
        _at_next_model_call(torch.nn.Module.compile)
    for epoch in range(UNTIMED_EPOCHS + TIMED_EPOCHS):
        for _ in range(updates):
            yield load()
        ends.append(seconds_since_start())  # The loop has come back for more, after its validation and checkpoint.
        if epoch == 0:
            report(FIRST_EPOCH, ends[0], note="its compiler's cache may be warm" if compiled else "")
    rates = [images / (ends[epoch] - ends[epoch - 1]) for epoch in range(UNTIMED_EPOCHS, len(ends))]
    report(EPOCH, *rates, note=f"{images:,} images; {_describe(peer, precisions)}", passed=_is_fair(precisions))

    batch, moments, repeats = load(), [], updates // 3
    for _ in range(2):  # In the first turn, the loader's workers are still filling their buffer.
        for _ in range(repeats):
            yield copy.copy(batch)
        if ON_GPU:
            torch.cuda.synchronize()
        moments.append(time.perf_counter())
    step_seconds = (moments[1] - moments[0]) / repeats
    report(STEP, batch_size / step_seconds, note=f"{1000 * step_seconds:.1f} ms, with the batch's copy to the device")

    report(LOADER, steady_rate((batch_size for _ in iter(load, None)), seconds), note="with augmentation")
    finish()


def _watch_batches(images: int, feed: Callable[[Callable[[], Any]], Iterator[Any]]) -> None:
    """Puts `feed` between the training loop and its loader, which is the one that has this many images."""
    iterator_class = torch.utils.data.dataloader._BaseDataLoaderIter
    load, feeds = iterator_class.__next__, {}

    def next_batch(iterator: Any) -> Any:
        if len(iterator._dataset) != images:
            return load(iterator)
        if iterator not in feeds:
            feeds[iterator] = feed(lambda: load(iterator))
        return next(feeds[iterator])

    iterator_class.__next__ = next_batch


def _at_next_model_call(action: Callable[[torch.nn.Module], object]) -> None:
    """The first module with parameters is the whole model. The hook is gone before anything is timed or compiled."""

    def hook(module: torch.nn.Module, inputs: Any) -> None:
        if next(module.parameters(), None) is not None:
            handle.remove()
            action(module)

    handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)


def _precision_of(model: torch.nn.Module) -> str:
    """A peer may turn its mixed precision off by itself, so the table says what it really used."""
    if torch.is_autocast_enabled():
        return f"autocast to {torch.get_autocast_dtype('cuda')}".replace("torch.", "")
    return " and ".join(sorted({str(each.dtype).removeprefix("torch.") for each in model.parameters()}))


def _is_fair(precisions: list[str]) -> bool:
    """A peer that ran in float32 on a GPU would flatter us, so its row is marked as failed."""
    return not ON_GPU or "float16" in "".join(precisions)


def _describe(peer: str, precisions: list[str]) -> str:
    device = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    return f"{importlib.metadata.version(peer)} with torch {torch.__version__} on {device}; {', '.join(precisions)}"


run_case(train, predict)
