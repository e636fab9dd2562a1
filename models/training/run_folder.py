"""The folder that a run keeps its settings, metrics, checkpoints and results in."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from jax_metal_ops import files
from jax_metal_ops.models.training.checkpoints import Checkpoints, read_record, write_record
from jax_metal_ops.models.training.processes import on_leader

RUN, _METRICS, CHECKPOINTS = "run.json", "metrics.jsonl", "checkpoints"
_SIGNS_OF_A_RUN = (RUN, _METRICS, CHECKPOINTS, "loss.png", "summary.json", "adapter", "model")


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
        self.path = Path("runs") if out is None else files.user_path(out)
        self._claim = contextlib.ExitStack()
        self._began_here = False
        try:
            self.path = Path(self.write(lambda: self._open(resume, is_new=out is None)))
        except BaseException:
            self._claim.close()
            raise
        self.checkpoints = Checkpoints(self.path / CHECKPOINTS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """A run that never took a step gives the folder up, so that it can be tried again."""
        with self._claim, contextlib.suppress(OSError):
            if self._began_here and self._present(_SIGNS_OF_A_RUN) == [RUN]:
                (self.path / RUN).unlink()

    def write(self, action: Callable[[], Any]) -> Any:
        """Runs `action` in the leader, and names the folder if the disk refuses."""

        def explained() -> Any:
            try:
                return action()
            except OSError as error:
                cause = error.strerror or error
                raise OSError(f"cannot write in {str(self.path)!r}: {cause}") from error

        return on_leader(explained)

    def steps(self) -> list[int]:
        """Those of the checkpoints, in order."""
        return self.write(self.checkpoints.steps)

    def read_run(self) -> dict[str, Any] | None:
        """What run.json holds, if the run has begun."""
        path = self.path / RUN
        return self.write(lambda: read_record(path, "settings") if os.path.lexists(path) else None)

    def write_run(self, settings: dict[str, Any], diverged: bool = False) -> None:
        def write() -> None:
            self._began_here |= not (self.path / RUN).exists()
            write_record(self.path / RUN, settings=settings, diverged=diverged)

        self.write(write)

    def restart_metrics(self, rows: Sequence[dict[str, Any]]) -> None:
        """Drops the rows of steps that were taken after the checkpoint, and will be again."""
        path = self.path / _METRICS
        text = "".join(json.dumps(row) + "\n" for row in rows)
        self.write(lambda: files.write_file(path, text) if rows else path.unlink(missing_ok=True))

    def record(self, row: dict[str, Any]) -> None:
        def append() -> None:
            with (self.path / _METRICS).open("a") as metrics:
                metrics.write(json.dumps(row) + "\n")

        self.write(append)

    def check_room_for(self, results: Sequence[str], steps: int) -> None:
        """Refuses to take steps whose results would find their names taken."""
        if steps not in self.steps() and (taken := self.write(lambda: self._present(results))):
            raise ValueError(
                f"{str(self.path / taken[0])!r} is where this run will save a result, and the run "
                "has steps left: move it away, and resume"
            )

    def publish(self, name: str, make: Callable[[Path], object]) -> Path:
        """`make(path)` writes a result of the finished run, which appears whole or not at all.

        Nothing is replaced. A finished run that is resumed finds its results, perhaps since edited.
        """
        target = self.path / name

        def publish() -> None:
            if not os.path.lexists(target):
                with files.staged(target) as draft:
                    make(draft)
                return
            with files.scratch(self.path) as scratch:
                make(made := scratch / name)
                weights = files.matching(made, ["*.safetensors"])
                if not all(files.is_same(made / file, target / file) for file in weights):
                    raise ValueError(
                        f"{str(target)!r} holds other weights than this run's, or in another "
                        "format: move it away, and resume to save them"
                    )
                for file in files.matching(made, ["*.json"]):
                    try:
                        json.loads((target / file).read_bytes())
                    except (FileNotFoundError, ValueError):
                        raise ValueError(
                            f"{str(target)!r} has lost its {file}, or that is damaged: move it "
                            "away, and resume to save it again"
                        ) from None

        self.write(publish)
        return target

    def _open(self, resume: bool, is_new: bool) -> str:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{str(self.path)!r} is a file: out must be a folder")
        if is_new:
            self.path = _new_folder(self.path)
            self._claim.callback(_remove_if_empty, self.path)
        where = repr(str(self.path))
        try:
            self._claim.enter_context(files.claimed(self.path))
        except BlockingIOError:
            raise ValueError(f"{where} is in use by a run that is still going") from None
        if signs := self._present(_SIGNS_OF_A_RUN):
            if RUN not in signs:
                raise ValueError(
                    f"{where} already holds a run's {signs[0]}, but no {RUN} to resume from: "
                    "choose another folder"
                )
            if not resume:
                raise ValueError(
                    f"{where} already holds a run: resume it, or choose another folder"
                )
        return str(self.path)

    def _present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self.path / name)]


def open_folder(
    out: "str | os.PathLike[str] | RunFolder | None", resume: bool
) -> contextlib.AbstractContextManager[RunFolder | None]:
    """No folder for None. One that the caller has claimed stays claimed afterwards."""
    if isinstance(out, RunFolder) or (out is None and not resume):
        return contextlib.nullcontext(out)
    return RunFolder(out, resume)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _new_folder(parent: Path) -> Path:
    parent.mkdir(exist_ok=True)
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
