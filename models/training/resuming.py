"""Saves a run's state, resumes from it, and decides which checkpoints to keep."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops import files
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.rounding import store_masters
from jax_metal_ops.models.training import processes
from jax_metal_ops.models.training.checkpoints import Checkpoints, read_record
from jax_metal_ops.models.training.history import History
from jax_metal_ops.models.training.loss import Loss, Partition
from jax_metal_ops.models.training.run_folder import CHECKPOINTS, RUN, RunFolder
from jax_metal_ops.models.training.run_identity import RunIdentity, checksum_of_shapes
from jax_metal_ops.models.training.step import Step, TrainState


class Checkpointer:
    def __init__(self, folder: RunFolder, identity: RunIdentity, loss: Loss, step: Step) -> None:
        self.folder, self._identity, self._loss, self._step = folder, identity, loss, step
        # The steps of the checkpoint that the run was resumed from, and of the last one.
        self._resumed = self.saved = max(folder.steps(), default=0)
        self._shapes = jax.eval_shape(step.start, loss.partition.weights)
        groups = ("weights", "mean", "variance") if step.is_adamw else ("weights",)
        # Those of the leaves of a TrainState, in order.
        self._names = [f"{group}/{name}" for group in groups for name in loss.partition.names]
        if step.is_adamw:
            self._names.insert(len(loss.specs), "optimizer/count")
        else:
            leaves = jax.tree.leaves_with_path(self._shapes.optimizer_state)
            paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
            self._names += [f"optimizer/{path}" for path in paths]
            checksum = checksum_of_shapes(paths, [leaf for _, leaf in leaves])
            identity.settings["the optimizer's state"] = checksum

    def begin(self) -> tuple[TrainState | None, History, Any]:
        """The last checkpoint's state, history and data state, or None where there are none.

        Nothing is written until the run in the folder is known to be this one.
        """
        folder, identity = self.folder, self._identity
        state, history, data_state = None, History(), None
        if record := folder.read_run():
            if not (changes := identity.differences_of_settings(record)):
                if self.saved:
                    state, history, data_state = self._read()
                changes = identity.differences_of_start(record, state and state.weights)
            if changes:
                raise ValueError(f"cannot resume {str(folder.path)!r}: {changes}")
            if state:
                identity.continue_from(record)
                placed = self._loss.sharding.place(state, self._step.state_specs)
                state = jax.tree.map(_from_stored, placed, self._shapes)
            if record["format"] == 1:
                folder.write(folder.checkpoints.discard_old_drafts)
        folder.write_run(identity.settings)
        folder.restart_metrics([report.as_row() for report in history.reports])
        return state, history, data_state

    def save(self, state: TrainState, history: History, data_state: Any) -> None:
        leaves = map(_to_stored, jax.tree.leaves((state.weights, state.optimizer_state)))
        arrays = dict(zip(self._names, map(processes.to_host, leaves), strict=True))
        step, folder = len(history.reports), self.folder
        record = vars(history) | {"reports": list(map(vars, history.reports))}
        folder.write(lambda: folder.checkpoints.save(step, arrays, history=record, data=data_state))
        self.saved = step
        # The oldest stays until a later one proves sound.
        self._discard(lambda steps: steps[1:-1])

    def keep_only_last(self) -> None:
        self._discard(lambda steps: steps[:-1])

    def go_back(self, is_sound: Callable[[int], bool]) -> str:
        """After a divergence, keeps the last sound checkpoint, and says how to go on."""
        folder, steps = self.folder, self.folder.steps()
        kept = list(filter(is_sound, steps))[-1:]
        # It may be all that the run had done before it was resumed, and this machine may be faulty.
        if not kept and steps and steps[0] <= self._resumed:
            kept = steps[:1]
        self._discard(lambda steps: [step for step in steps if step not in kept])
        folder.write_run(self._identity.settings, diverged=True)
        advice = f"Lower the learning rate, and resume the run in {str(folder.path)!r}"
        if not kept:
            return f"{advice}: it will start again"
        if is_sound(kept[0]):
            return f"{advice}: it will go on from {str(folder.checkpoints.path(kept[0]))!r}"
        return "Its checkpoint is not sound either: start a new run with a lower learning rate"

    def _discard(self, choose: Callable[[list[int]], list[int]]) -> None:
        checkpoints = self.folder.checkpoints
        self.folder.write(lambda: checkpoints.discard(choose(checkpoints.steps())))

    def _read(self) -> tuple[TrainState, History, Any]:
        # Format 1 did not store the count.
        arrays = {"optimizer/count": np.array(self.saved, np.int32)}

        def read() -> Any:
            files.tidy(self.folder.checkpoints.folder)
            record, stored = self.folder.checkpoints.read(self.saved)
            arrays.update(stored)
            return record

        record = processes.on_leader(read)
        shapes, structure = jax.tree.flatten(self._shapes)
        shapes = jax.eval_shape(lambda leaves: list(map(_to_stored, leaves)), shapes[:-1])
        leaves = [
            processes.from_leader(
                arrays[name] if processes.is_leader() else np.empty(s.shape, s.dtype)
            )
            for name, s in zip(self._names, shapes, strict=True)
        ]
        history = History.of(record["history"])
        return jax.tree.unflatten(structure, [*leaves, np.True_]), history, record.get("data")


def _to_stored(array: jax.Array) -> jax.Array:
    """NumPy's files hold neither random keys nor bfloat16, and an optimizer's state may."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array)
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def _from_stored(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    is_key = jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(array) if is_key else array.astype(like.dtype)


def load_checkpoint(model: HybridLM, out: str | os.PathLike[str]) -> int:
    """Gives `model` the trained weights of a run's last checkpoint, and returns its step.

    The model must be built as the run's was, in any dtype. If the run trained an adapter, it needs
    one like it, on the same base model. Any other is refused, and left unchanged.
    """
    folder = files.user_path(out)
    checkpoints, where = Checkpoints(folder / CHECKPOINTS), repr(str(folder))
    with files.reading(checkpoints.folder):
        if not (steps := checkpoints.steps()):
            raise FileNotFoundError(f"{where} holds no checkpoint")
        _, arrays = checkpoints.read(steps[-1], "weights/")
    stored = {name.removeprefix("weights/"): array for name, array in arrays.items()}
    partition = Partition(model)
    own = dict(zip(partition.names, partition.weights, strict=True))
    for name in own | stored:
        there, here = (
            list(side[name].shape) if name in side else "absent" for side in (stored, own)
        )
        if there != here:
            raise ValueError(f"{name} is {there} in {where}, and {here} in this model")
    identity, record = RunIdentity(model, partition, {}), read_record(folder / RUN, "settings")
    if changes := identity.differences_of_model(record):
        raise ValueError(f"{where} trained another model: {changes}")
    identity.continue_from(record)
    store_masters(model, partition.as_state([jnp.asarray(stored[name]) for name in own]))
    identity.note_trained()
    return steps[-1]
