"""A run's checkpoints: folders named step-N, each with Orbax arrays and a JSON record."""

import errno
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_metal_ops.models import _files

# Of a run's folder and of its checkpoints. It rises when older code would misread them.
FORMAT = 1
_RECORD, _ARRAYS = "checkpoint.json", "arrays"
_NAME = re.compile(r"step-(\d+)")


def write_record(path: Path, **fields: Any) -> None:
    _files.write_whole(path, json.dumps({"format": FORMAT, **fields}) + "\n")


def read_record(path: Path, field: str) -> dict[str, Any]:
    """The object that a record holds under `field`."""
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
        if version == FORMAT:
            return {**record[field]}
    except (ValueError, TypeError, KeyError, RecursionError, FileNotFoundError):
        raise ValueError(f"{str(path)!r} is missing or damaged") from None
    raise ValueError(
        f"{str(path)!r} has format {version!r}, and this version of jax-metal-ops reads {FORMAT}"
    )


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def save(self, step: int, arrays: Any, history: Any) -> None:
        """Touches no earlier checkpoint."""
        self.folder.mkdir(exist_ok=True)
        # Orbax goes on writing after its first failure, so a plain lack of room is caught here.
        needed = sum(array.nbytes for array in jax.tree.leaves(arrays))
        if needed > shutil.disk_usage(self.folder).free:
            cause = f"{os.strerror(errno.ENOSPC)} for a checkpoint of {needed / 2**20:,.1f} MiB"
            raise OSError(errno.ENOSPC, cause)
        with _files.staged(self.path(step)) as draft:
            draft.mkdir()
            write_record(draft / _RECORD, history=history)
            try:
                _checkpointer().save((draft / _ARRAYS).absolute(), arrays)
            except ValueError as error:
                # This is how TensorStore reports a failed write.
                raise OSError(None, _cause(error)) from error

    def history(self, step: int) -> Any:
        return read_record(self.path(step) / _RECORD, "history")

    def arrays(self, step: int) -> dict[str, dict[str, np.ndarray]]:
        checkpointer, path = _checkpointer(), self.path(step)
        try:
            return checkpointer.restore((path / _ARRAYS).absolute())
        except Exception as error:  # Orbax raises the base class for an unreadable array.
            raise ValueError(
                f"{str(path)!r} is damaged ({_cause(error)}): remove it to go on without it"
            ) from error

    def discard(self, steps: list[int]) -> None:
        for step in steps:
            _files.discard(self.path(step))


def _checkpointer() -> Any:
    # Imported late, since it takes seconds.
    import orbax.checkpoint as orbax

    # Only the leader calls it, so it must wait for no other process.
    alone = orbax.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)


def _cause(error: Exception) -> str:
    """TensorStore's messages run to pages, with the system's error code somewhere inside."""
    found = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(found[1])) if found else str(error).partition("\n")[0][:120]
