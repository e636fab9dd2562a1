"""The training loop that `train` and `finetune` share."""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_metal_ops.models import processes
from jax_metal_ops.models.hybrid import HybridLM
from jax_metal_ops.models.recipe import Recipe, fingerprint
from jax_metal_ops.models.run_folder import CHECKPOINTS, RunFolder, describe_changes
from jax_metal_ops.models.sharding import Layout
from jax_metal_ops.models.snapshots import Snapshots
from jax_metal_ops.models.step import AnyBatch, Carry, Objective, Step
from jax_metal_ops.nn._settings import Settings
from jax_metal_ops.runtime.pins import pinned

# The loop waits for a step only when this many later ones are queued, so the device never idles.
_STEPS_AHEAD = 4


@dataclass(frozen=True)
class StepReport:
    """One training step. `loss` and `gradient_norm` are from before its update and clipping."""

    # Counts from 1.
    step: int
    loss: float
    gradient_norm: float
    learning_rate: float
    # Since the run began, compilation included.
    seconds: float
    # Of real tokens, averaged from the end of the first step, whose time is mostly compilation.
    tokens_per_second: float
    # After the update, at the steps where it is measured.
    validation_loss: float | None = None

    def as_row(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass
class History:
    """A run from its first step, however often it was resumed."""

    reports: list[StepReport] = field(default_factory=list)
    # Before any update.
    initial_validation_loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the loop is given, besides the model."""

    recipe: Recipe
    # Each step's batches, from the first step on. A resumed run skips those that it has used.
    batches: Iterator[Sequence[AnyBatch]]
    validation: Sequence[AnyBatch]
    # What else must be the same for a run to be resumed.
    identity: dict[str, Any]
    layout: Layout
    checkpoint_every: int
    # None validates only at the end. A number validates at the start too.
    validate_every: int | None
    on_step: Callable[[StepReport], None] | None


class Loop:
    def __init__(self, model: HybridLM, job: Job, folder: RunFolder | None) -> None:
        job.layout.check_every_process_takes_part()
        self._model, self._job, self._folder = model, job, folder
        self._objective = objective = Objective(model, job.layout)
        self._step = Step(objective, job.recipe.weight_decay, job.recipe.clip_norm)
        self._history = History()
        # Each step's number of tokens, and its loss and norm on the device.
        self._queued: collections.deque[tuple[int, Any]] = collections.deque()
        # The step of the last checkpoint.
        self._saved = 0

    def run(self) -> History:
        """The model takes its new weights when this ends, however it ends."""
        objective, layout = self._objective, self._job.layout
        self._carry = self._first_carry()
        self._frozen = layout.place(objective.frozen, objective.frozen_specs)
        try:
            with pinned(self._frozen), _deferring_interrupts() as interrupted:
                self._take_steps(interrupted)
        finally:
            # A step that was itself interrupted has consumed its inputs and returned nothing.
            if not any(weight.is_deleted() for weight in self._carry.weights):
                weights = self._carry.weights
                if layout.mesh is not None:
                    weights = [jnp.asarray(processes.to_host(weight)) for weight in weights]
                nnx.update(self._model, objective.as_state(weights))
        return self._history

    def _take_steps(self, interrupted: threading.Event) -> None:
        job, recipe, reports = self._job, self._job.recipe, self._history.reports
        done = len(reports)
        self._start = time.perf_counter() - (reports[-1].seconds if reports else 0)
        self._timed_from: float | None = None
        self._timed_tokens = 0
        if job.validate_every and not done:
            self._history.initial_validation_loss = self._validate(0)
        for step, batches in enumerate(itertools.islice(job.batches, done, recipe.steps), done + 1):
            self._carry, measures = self._step(
                self._carry, self._frozen, batches, recipe.rate(step), recipe.accumulation > 1
            )
            measures.copy_to_host_async()
            self._queued.append((sum(batch.count_tokens() for batch in batches), measures))
            if jax.process_count() > 1:
                # Their collectives must come in one order, so processes do not run ahead.
                jax.block_until_ready(self._carry)
            is_last = step == recipe.steps
            stops = any(processes.from_each(interrupted.is_set())) and not is_last
            saves = self._folder and (stops or is_last or step % job.checkpoint_every == 0)
            validates = is_last or step % (job.validate_every or recipe.steps) == 0
            waits = stops or saves or validates or step == done + 1 or jax.process_count() > 1
            while self._queued and (waits or self._should_report()):
                self._report_oldest(validates and len(self._queued) == 1)
            if saves:
                self._save(step)
            if stops:
                saved = f"; it is saved in {str(self._folder.path)!r}" if self._folder else ""
                raise KeyboardInterrupt(f"interrupted after step {step}{saved}")
        self._discard(lambda steps: steps[:-1])

    def _should_report(self) -> bool:
        return len(self._queued) > _STEPS_AHEAD or self._queued[0][1].is_ready()

    def _report_oldest(self, validates: bool) -> None:
        tokens, measures = self._queued.popleft()
        loss, norm = measures.tolist()
        step = len(self._history.reports) + 1
        if not math.isfinite(loss + norm):
            self._diverge(step, f"the loss is {loss:.4g} and the gradient's norm is {norm:.4g}")
        if step - 1 == self._saved:
            # Only now are the last checkpoint's weights known to be sound.
            self._discard(lambda steps: steps[:-1])
        now = time.perf_counter()
        if self._timed_from is None:
            self._timed_from, speed = now, tokens / (now - self._start)
        else:
            self._timed_tokens += tokens
            speed = self._timed_tokens / (now - self._timed_from)
        rate, validation = self._job.recipe.rate(step), self._validate(step) if validates else None
        report = StepReport(step, loss, norm, rate, now - self._start, speed, validation)
        self._history.reports.append(report)
        if self._folder:
            self._folder.record(report.as_row())
        if self._job.on_step is not None:
            self._job.on_step(report)

    def _validate(self, step: int) -> float | None:
        if not self._job.validation:
            return None
        loss = self._objective.mean_loss(self._carry.weights, self._frozen, self._job.validation)
        if not math.isfinite(loss):
            self._diverge(step, f"the validation loss is {loss}")
        return loss

    def _diverge(self, step: int, symptom: str) -> None:
        # The weights that gave this step's loss are not worth keeping in place of earlier ones.
        if len(self._history.reports) == self._saved:
            self._discard(lambda steps: steps[1:])
        message = f"training diverged at step {step}: {symptom}; try a lower learning rate"
        if (folder := self._folder) and (steps := folder.write(folder.snapshots.steps)):
            message += f". The last checkpoint is {str(folder.snapshots.path(steps[-1]))!r}"
        raise FloatingPointError(message)

    def _discard(self, choose: Callable[[list[int]], list[int]]) -> None:
        if folder := self._folder:
            folder.write(lambda: folder.snapshots.discard(choose(folder.snapshots.steps())))

    def _settings(self) -> dict[str, Any]:
        objective = self._objective
        shapes = [np.array(weight.shape, np.int64) for weight in objective.weights]
        names = np.frombuffer(" ".join(objective.names).encode(), np.uint8)
        return {
            "training": "an adapter" if objective.has_adapter else "all weights",
            **self._job.identity,
            **dataclasses.asdict(self._job.recipe),
            **dataclasses.asdict(self._model.config),
            "dtype": jnp.dtype(self._model.embed.dtype or self._model.embed.embedding.dtype).name,
            "the list of trained weights": fingerprint([names, *shapes]),
            "the frozen model": fingerprint(objective.frozen),
        }

    def _first_carry(self) -> Carry:
        objective, layout, folder = self._objective, self._job.layout, self._folder
        settings = self._settings() if folder or jax.process_count() > 1 else {}
        if folder:
            self._saved = folder.begin(settings)
        if jax.process_count() > 1:
            start = None if self._saved else fingerprint(objective.weights)
            first, *rest = processes.from_each(settings | {"the initial model": start})
            for index, other in enumerate(rest, 1):
                if changes := describe_changes(first, other):
                    raise ValueError(f"process {index} differs from process 0: {changes}")
        if folder and self._saved:
            carry = layout.place(self._restore(folder), self._step.carry_specs)
        else:
            carry = self._step.start(layout.place(objective.weights, objective.specs))
        if folder:
            folder.restart_metrics([report.as_row() for report in self._history.reports])
        return carry

    def _save(self, step: int) -> None:
        folder, carry, history = self._folder, self._carry, self._history
        assert folder is not None
        groups = {"weights": carry.weights, "mean": carry.moments.mu, "variance": carry.moments.nu}
        arrays = {
            group: dict(zip(self._objective.names, map(processes.to_host, members), strict=True))
            for group, members in groups.items()
        }
        record = vars(history) | {"reports": [report.as_row() for report in history.reports]}
        folder.write(lambda: folder.snapshots.save(step, arrays, record))
        self._saved = step

    def _restore(self, folder: RunFolder) -> Carry:
        arrays: dict[str, dict[str, np.ndarray]] = {}

        def read() -> Any:
            history = folder.snapshots.history(self._saved)
            arrays.update(folder.snapshots.arrays(self._saved))
            return history

        record = processes.on_leader(read)
        self._history = History(
            **record | {"reports": [StepReport(**r) for r in record["reports"]]}
        )

        def shared(group: str) -> list[np.ndarray]:
            return [
                processes.from_leader(arrays[group][name] if arrays else np.empty(own.shape, "f4"))
                for name, own in zip(self._objective.names, self._objective.weights, strict=True)
            ]

        moments = optax.ScaleByAdamState(np.int32(self._saved), shared("mean"), shared("variance"))
        return Carry(shared("weights"), moments, np.True_)


def mean_loss(model: HybridLM, batches: Iterable[AnyBatch], layout: Layout) -> float:
    """The mean over all the targets of `batches`."""
    objective = Objective(model, layout)
    weights = layout.place(objective.weights, objective.specs)
    frozen = layout.place(objective.frozen, objective.frozen_specs)
    with pinned((weights, frozen)):
        return objective.mean_loss(weights, frozen, batches)


def load_checkpoint(model: HybridLM, out: str | os.PathLike[str]) -> int:
    """Gives `model` the trained weights of a run's last checkpoint, and returns its step.

    The model must be built as the run's was, with its adapter if it had one.
    """
    snapshots = Snapshots(Path(out) / CHECKPOINTS)
    if not (steps := snapshots.steps()):
        raise FileNotFoundError(f"{os.fspath(out)!r} holds no checkpoint")
    # Reading the record checks the format.
    snapshots.history(steps[-1])
    stored = snapshots.arrays(steps[-1])["weights"]
    objective = Objective(model, Layout(Settings("load_checkpoint")))
    own = dict(zip(objective.names, objective.weights, strict=True))
    for name in own | stored:
        there, here = (
            list(side[name].shape) if name in side else "absent" for side in (stored, own)
        )
        if there != here:
            raise ValueError(f"{name} is {there} in {os.fspath(out)!r}, and {here} in this model")
    nnx.update(model, objective.as_state([jnp.asarray(stored[name]) for name in own]))
    return steps[-1]


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, and a second raises as usual."""
    interrupted = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
