"""What a run reports about its steps."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StepReport:
    """One training step. `loss` and `gradient_norm` are from before its update and clipping."""

    # Counts from 1.
    step: int
    loss: float
    gradient_norm: float
    # None if the optimizer sets its own.
    learning_rate: float | None
    # Since the run began, compilation included.
    seconds: float
    # Of real tokens, averaged from the end of the first step, whose time is mostly compilation.
    tokens_per_second: float
    # After the update, at the steps where it is measured.
    validation_loss: float | None = None
    # The objective's. One that has no finite mean in this step is None.
    metrics: dict[str, float | None] = field(default_factory=dict, hash=False)

    def as_row(self) -> dict[str, Any]:
        """Its line of metrics.jsonl."""
        row = {name: value for name, value in vars(self).items() if value is not None}
        metrics = row.pop("metrics")
        return row | metrics


@dataclass
class History:
    """A run from its first step, however often it was resumed."""

    reports: list[StepReport] = field(default_factory=list)
    # Before any update.
    initial_validation_loss: float | None = None

    @staticmethod
    def of(record: dict[str, Any]) -> "History":
        history = History(**record)
        history.reports = [StepReport(**report) for report in record["reports"]]
        return history
