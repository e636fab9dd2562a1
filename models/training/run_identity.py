"""What makes two runs the same run, and which models a checkpoint belongs to."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_metal_ops.models.checkpoints.precision import main_dtype
from jax_metal_ops.models.config import HybridConfig
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.training.config import fingerprint
from jax_metal_ops.models.training.loss import Partition
from jax_metal_ops.models.training.processes import from_each
from jax_metal_ops.nn.lora import adapters

_SCALES, _FROZEN, _STORED_AS = "LoRA's alpha / rank", "the frozen model", "the weights' dtype"
_START = "the starting point"
# For the weights that runs have left in models, where those runs started.
_STARTS: dict[str, str] = {}


def _describe_changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Names each setting that differs, or is empty."""
    before, after = json.loads(json.dumps([before, after]))
    return "; ".join(
        f"{name} was {before.get(name)} and is now {after.get(name)}"
        for name in before | after
        if before.get(name) != after.get(name)
    )


class RunIdentity:
    """A model's settings and a run's, to record in run.json or to compare with a record."""

    def __init__(
        self, model: HybridLM, partition: Partition, run: dict[str, Any], held: Sequence[Any] = ()
    ) -> None:
        """`held` are the objective's arrays."""
        self._model, self._partition = model, partition
        self._of_model = {
            "training": "an adapter" if partition.has_adapter else "all weights",
            _SCALES: sorted({adapter.scale for adapter in adapters(model).values()}),
            **dataclasses.asdict(model.config),
            "the list of trained weights": checksum_of_shapes(partition.names, partition.weights),
            _FROZEN: _checksum(partition.frozen),
        }
        self.settings = {
            **run,
            **({"the objective's weights": _checksum(held)} if held else {}),
            **self._of_model,
            "dtype": model.dtype.name,
            _STORED_AS: main_dtype(model).name,
            _START: self._describe_start(partition.weights),
        }

    def check_processes_agree(self, resumes: bool) -> None:
        start = None if resumes else fingerprint(self._partition.weights)
        first, *rest = from_each(self.settings | {"the initial model": start})
        for index, other in enumerate(rest, 1):
            if changes := _describe_changes(first, other):
                raise ValueError(f"process {index} differs from process 0: {changes}")

    def differences_of_model(self, record: dict[str, Any]) -> str:
        """How the model differs from the run's, but for its dtype and the weights that train."""
        stored = self._upgraded(record)
        return _describe_changes(
            {name: stored.get(name) for name in self._of_model}, self._of_model
        )

    def differences_of_settings(self, record: dict[str, Any]) -> str:
        """What forbids resuming the run, but for its starting point."""
        stored = self._upgraded(record) | {_START: self.settings[_START]}
        rate = self.settings["learning_rate"]
        if record.get("diverged") and rate and rate < (stored["learning_rate"] or 0):
            stored["learning_rate"] = rate
        return _describe_changes(stored, self.settings)

    def differences_of_start(self, record: dict[str, Any], checkpoint: list[Any] | None) -> str:
        """The model must hold the weights that the run began with, or some that it trained."""
        start, own = self._upgraded(record).get(_START), self.settings[_START]
        if start in (own, _STARTS.get(own)) or (checkpoint and _checksum(checkpoint) == own):
            return ""
        return _describe_changes({_START: start}, {_START: own})

    def continue_from(self, record: dict[str, Any]) -> None:
        """The model's own weights are dropped for a checkpoint's, so the start is the record's."""
        self.settings[_START] = self._upgraded(record)[_START]

    def note_trained(self) -> None:
        """Lets the model, as it now is, resume this run."""
        _STARTS[self._describe_start(Partition(self._model).weights)] = self.settings[_START]

    def _describe_start(self, weights: list[Any]) -> str:
        """Random weights are all alike, since another device draws them differently."""
        if not self._partition.has_adapter:
            return _checksum(weights) if self._model.origin else "a new model"
        is_new = not any(
            np.asarray(adapter.b[...]).any() for adapter in adapters(self._model).values()
        )
        return "a new adapter" if is_new else _checksum(weights)

    def _upgraded(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record's settings, in today's format."""
        # A run is older than any option of the config that it does not name.
        stored = dataclasses.asdict(HybridConfig()) | record["settings"]
        if record["format"] > 1:
            return stored
        # Format 1 named a base model by its path, and could not compare the rest of these.
        stored = {name: self.settings[name] for name in (_SCALES, _STORED_AS, _START)} | stored
        origin = self._model.origin
        if (base := stored.pop("the base model", None)) and base != (origin and origin.source):
            stored[_START] = base
        if any(stored.get(_FROZEN) == checksum for checksum in self._checksums_of_format_1()):
            stored[_FROZEN] = self.settings[_FROZEN]
        return stored

    def _checksums_of_format_1(self) -> Iterator[str]:
        """It covered the frozen weights' bytes, in whichever dtype they had been loaded."""
        frozen, kinds = self._partition.frozen, self._partition.frozen_kinds
        yield fingerprint(frozen)
        for dtype in (jnp.bfloat16, jnp.float32, jnp.float16):
            yield fingerprint(
                np.asarray(array).astype(dtype if issubclass(kind, nnx.Param) else array.dtype)
                for array, kind in zip(frozen, kinds, strict=True)
            )


def checksum_of_shapes(names: Sequence[str], arrays: Sequence[Any]) -> str:
    shapes = [np.array(array.shape, np.int64) for array in arrays]
    return fingerprint([np.frombuffer(" ".join(names).encode(), np.uint8), *shapes])


def _checksum(weights: Iterable[Any]) -> str:
    """Of the values in bfloat16, so that it is the same however a checkpoint was loaded."""
    arrays = map(np.asarray, weights)
    # Packed codes fill all their bits.
    return fingerprint(
        x if x.dtype.kind == "u" else x.astype(jnp.bfloat16, copy=False) for x in arrays
    )
