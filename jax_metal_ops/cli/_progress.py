"""A training run's progress bar, summary and plot."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jax_metal_ops.cli._terminal import Log, show
from jax_metal_ops.models.training.history import StepReport
from jax_metal_ops.models.training.processes import is_leader
from jax_metal_ops.models.training.run_folder import RunFolder
from jax_metal_ops.runtime.choice import implementation_in_use

_SUMMARY, _PLOT = "summary.json", "loss.png"


@contextlib.contextmanager
def progress(
    steps: int, folder: RunFolder, results: Sequence[str]
) -> Iterator[Callable[[StepReport], None]]:
    """Also refuses to begin if `results`, which the command will save, could not be."""
    folder.check_room_for([*results, _SUMMARY, _PLOT], steps)
    done = max(folder.steps(), default=0)
    if done:
        show(f"last checkpoint: step {done}")
    with contextlib.ExitStack() as stack:
        bar = None

        def on_step(report: StepReport) -> None:
            nonlocal bar
            name, value, _ = _headline(report)
            status = f"{name} {value:.3f}, {report.tokens_per_second:,.0f} tokens/s"
            # Begun late, so that a refusal to resume is not buried under it.
            bar = bar if bar is not None else stack.enter_context(_bar(done, steps))
            bar.set_postfix_str(status, refresh=False)
            bar.update()

        show("compiling" if done < steps else "no steps are left")
        yield on_step


def _bar(done: int, steps: int) -> Any:
    return tqdm(
        initial=done,
        total=steps,
        desc=implementation_in_use(),
        unit="step",
        file=Log(sys.stderr),
        dynamic_ncols=True,
        # A log file keeps every redraw.
        mininterval=0.1 if sys.stderr.isatty() else 5,
        disable=not is_leader(),
    )


def publish_results(
    folder: RunFolder, reports: Sequence[StepReport], unit: str, **summary: Any
) -> None:
    last = reports[-1]
    name, training, validation = _headline(last)
    in_units = f" nats a {unit}" * (name == "loss")
    show(f"training {name}: {training:.4f}{in_units} at step {last.step}")
    if validation is not None:
        show(f"validation {name}: {validation:.4f}{in_units}")
    text = json.dumps({"validation_loss": last.validation_loss, **summary}, indent=2) + "\n"
    folder.publish(_SUMMARY, lambda path: path.write_text(text))
    folder.publish(_PLOT, lambda path: _plot(path, reports, unit))


def _headline(report: StepReport) -> tuple[str, float, float | None]:
    """What shows a run's progress, in training and in validation. GRPO's loss does not."""
    held_out = report.validation_loss
    if (reward := report.metrics.get("reward")) is None:
        return "loss", report.loss, held_out
    return "reward", reward, None if held_out is None else 0 - held_out


def _plot(path: Path, reports: Sequence[StepReport], unit: str) -> None:
    # Imported late, since it takes a second that --help and mistakes need not wait for.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps = [report.step for report in reports]
    names, losses, held_out = zip(*map(_headline, reports), strict=True)
    axes.plot(steps, losses, marker="." if len(losses) < 50 else "", label="training")
    if checks := [pair for pair in zip(steps, held_out, strict=True) if pair[1] is not None]:
        axes.plot(*zip(*checks, strict=True), "o-", label=f"validation: {checks[-1][1]:.3f}")
    axes.set(xlabel="step", ylabel=names[-1] + f" (nats a {unit})" * (names[-1] == "loss"))
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, format="png", dpi=120)
