"""The folder that a run keeps its settings, metrics, checkpoints and results in."""

import contextlib
import fcntl
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from jax_metal_ops.models import _files
from jax_metal_ops.models.processes import on_leader
from jax_metal_ops.models.snapshots import Snapshots, read_record, write_record

_RUN, _METRICS, CHECKPOINTS = "run.json", "metrics.jsonl", "checkpoints"
_SIGNS_OF_A_RUN = (_RUN, _METRICS, CHECKPOINTS, "loss.png", "summary.json", "adapter", "model")


class RunFolder:
    """Claims `out`, or else a new folder under runs/, until it is closed.

    A folder that holds a run is refused, unless `resume` is set. In a job of several processes,
    all call each method, and only the leader touches the disk.
    """

    def __init__(self, out: str | os.PathLike[str] | None, resume: bool = False) -> None:
        if out == "":
            raise ValueError("out must name a folder, got ''")
        if resume and out is None:
            raise ValueError("resume needs out, the folder of the run to continue")
        self.path = Path("runs" if out is None else out)
        self._lock: int | None = None
        self._is_new = out is None
        try:
            self.path = Path(self.write(lambda: self._claim(resume)))
        except BaseException:
            self._unlock()
            raise
        self.snapshots = Snapshots(self.path / CHECKPOINTS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """A run that never took a step gives the folder up, so that it can be tried again."""
        if self._lock is not None and self._signs_of_a_run() in ([], [_RUN]):
            with contextlib.suppress(OSError):
                (self.path / _RUN).unlink(missing_ok=True)
                if self._is_new:
                    self.path.rmdir()
        self._unlock()

    def write(self, action: Callable[[], Any]) -> Any:
        """Runs `action` in the leader, and names the folder if the disk refuses."""

        def explained() -> Any:
            try:
                return action()
            except OSError as error:
                cause = error.strerror or error
                raise OSError(f"cannot write in {str(self.path)!r}: {cause}") from error

        return on_leader(explained)

    def begin(self, settings: dict[str, Any]) -> int:
        """Records a new run's settings or checks an old one's. Gives the last checkpoint's step."""

        def begin() -> int:
            if not (self.path / _RUN).exists():
                write_record(self.path / _RUN, settings=settings)
            stored = read_record(self.path / _RUN, "settings")
            if changes := describe_changes(stored, settings):
                raise ValueError(f"cannot resume {str(self.path)!r}: {changes}")
            _files.clear_unfinished(self.snapshots.folder)
            return max(self.snapshots.steps(), default=0)

        return self.write(begin)

    def restart_metrics(self, rows: Sequence[dict[str, Any]]) -> None:
        """Drops the rows of steps that were taken after the checkpoint, and will be again."""
        path = self.path / _METRICS
        text = "".join(json.dumps(row) + "\n" for row in rows)
        self.write(lambda: _files.write_whole(path, text) if rows else path.unlink(missing_ok=True))

    def record(self, row: dict[str, Any]) -> None:
        def append() -> None:
            with (self.path / _METRICS).open("a") as metrics:
                metrics.write(json.dumps(row) + "\n")

        self.write(append)

    def publish(self, name: str, make: Callable[[Path], object]) -> Path:
        """`make(path)` writes a result of the finished run, which appears whole or not at all."""

        def publish() -> None:
            # A finished run that is resumed has the same results, which may since be in use.
            if not (self.path / name).exists():
                with _files.staged(self.path / name) as draft:
                    make(draft)

        self.write(publish)
        return self.path / name

    def _claim(self, resume: bool) -> str:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{str(self.path)!r} is a file: out must be a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if self._is_new:
            self.path = _new_folder(self.path)
        where = repr(str(self.path))
        # The system drops this lock when the process ends, however it ends.
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{where} is in use by a run that is still going") from None
        if signs := self._signs_of_a_run():
            if _RUN not in signs:
                raise ValueError(
                    f"{where} already holds a run's {signs[0]}, but no {_RUN} to resume from: "
                    "choose another folder"
                )
            if not resume:
                raise ValueError(
                    f"{where} already holds a run: resume it, or choose another folder"
                )
        return str(self.path)

    def _signs_of_a_run(self) -> list[str]:
        return [name for name in _SIGNS_OF_A_RUN if os.path.lexists(self.path / name)]

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def open_folder(
    out: "str | os.PathLike[str] | RunFolder | None", resume: bool
) -> contextlib.AbstractContextManager[RunFolder | None]:
    """No folder for None. One that the caller has claimed stays claimed afterwards."""
    if isinstance(out, RunFolder) or (out is None and not resume):
        return contextlib.nullcontext(out)
    return RunFolder(out, resume)


def describe_changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Names each setting that differs, or is empty."""
    before, after = json.loads(json.dumps([before, after]))
    return "; ".join(
        f"{name} was {before.get(name)} and is now {after.get(name)}"
        for name in before | after
        if before.get(name) != after.get(name)
    )


def _new_folder(parent: Path) -> Path:
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
