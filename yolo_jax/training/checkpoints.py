"""Checkpoints, by Orbax. One holds a single copy of the state, so it opens on any number of devices."""

from typing import Any, NamedTuple

import jax
from etils import epath
from flax import serialization
from orbax.checkpoint import v1 as orbax

from yolo_jax.errors import UserError
from yolo_jax.training.step import TrainState
from yolo_jax.weights.saved import check_format_version

FORMAT_VERSION = 1
KEPT = 2


class Checkpoint(NamedTuple):
    state: TrainState
    best: dict[str, Any]  # the best validation so far: its epoch and metrics. Empty before the first


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._checkpointer = orbax.training.Checkpointer(
            folder.resolve(),
            preservation_policy=orbax.training.preservation_policies.LatestN(KEPT),
            cleanup_tmp_directories=True,
        )

    def save(self, checkpoint: Checkpoint) -> None:
        """Returns as soon as the state is on the host."""
        state = jax.device_get(checkpoint.state)
        run = {"format_version": FORMAT_VERSION, "best": checkpoint.best, "layout": _layout(state)}
        parts = {"state": serialization.to_state_dict(state), "run": run}
        self._checkpointer.save_checkpointables_async(int(state.step), parts, force=True)

    def latest(self, template: TrainState) -> Checkpoint | None:
        if self._checkpointer.latest is None:
            return None
        parts = self._checkpointer.load_checkpointables()
        check_format_version(parts["run"]["format_version"], FORMAT_VERSION, self._folder)
        if parts["run"]["layout"] != _layout(template):
            raise UserError(
                f"{self._folder} was saved by a model with other variables. Restore it, or choose another --out."
            )
        return Checkpoint(serialization.from_state_dict(template, parts["state"]), parts["run"]["best"])

    def close(self) -> None:
        """Waits for the last save."""
        self._checkpointer.close()


def _layout(state: TrainState) -> dict[str, list[Any]]:
    """The names and shapes of the arrays that each vector holds, in order."""
    groups = (*state.params.layout, *state.statistics.layout, *state.memory.layout)
    layout = {group: [["/".join(path), list(shape)] for path, shape in members] for group, members in groups}
    own = [[jax.tree_util.keystr(path), list(x.shape)] for path, x in jax.tree.leaves_with_path(state.loss_state)]
    return layout | {"loss_state": own}
