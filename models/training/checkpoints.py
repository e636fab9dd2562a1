"""A run's checkpoints: folders named step-N, each with NumPy arrays and a JSON record."""

import errno
import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jax_metal_ops import files
from jax_metal_ops.models.training.history import History

# Of a run's folder and of its checkpoints. It rises when older code would misread them.
FORMAT = 2
_RECORD, _ARRAYS = "checkpoint.json", "arrays.npz"
# Format 1 had a folder of arrays.
_PARTS = (_RECORD, _ARRAYS, "arrays")
# A flipped bit in a zip's directory may ask for a password, or for a method that does not exist.
_DAMAGE = (ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)
_NAME = re.compile(r"step-([1-9][0-9]*)")
# What a killed run of format 1 left.
_OLD_DRAFT = re.compile(_NAME.pattern + r"\.unfinished")


def write_record(path: Path, **fields: Any) -> None:
    files.write_file(path, json.dumps({"format": FORMAT, **fields}) + "\n")


def read_record(path: Path, field: str) -> dict[str, Any]:
    """The whole record, which must hold an object under `field`."""
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
        if version in range(1, FORMAT + 1):
            return record | {field: {**record[field]}}
    except (ValueError, TypeError, KeyError, RecursionError, FileNotFoundError):
        raise ValueError(f"{str(path)!r} is missing or damaged, or is another tool's") from None
    raise ValueError(
        f"{str(path)!r} has format {version!r}, and this version of jax-metal-ops reads "
        f"1 to {FORMAT}"
    )


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        ours = (path for path in self.folder.glob("step-*") if _parts_in(path))
        names = (_NAME.fullmatch(path.name) for path in ours)
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def save(self, step: int, arrays: dict[str, Any], **record: Any) -> None:
        """Touches no earlier checkpoint. The new one appears only once it has been read back."""
        self.folder.mkdir(exist_ok=True)
        files.tidy(self.folder)
        # Filling the disk first would hurt whatever else is writing to it.
        needed = sum(array.nbytes for array in arrays.values())
        if needed > shutil.disk_usage(self.folder).free:
            cause = f"{os.strerror(errno.ENOSPC)} for a checkpoint of {needed / 2**20:,.1f} MiB"
            raise OSError(errno.ENOSPC, cause)
        with files.staged(self.path(step)) as draft:
            draft.mkdir()
            write_record(draft / _RECORD, **record)
            np.savez(draft / _ARRAYS, **arrays)
            if not _holds(draft / _ARRAYS, arrays):
                raise OSError(errno.EIO, f"the checkpoint of step {step} did not read back")

    def read(self, step: int, prefix: str = "") -> tuple[Any, dict[str, np.ndarray]]:
        """The record, and the arrays whose names begin with `prefix`."""
        path = self.path(step)
        record = read_record(path / _RECORD, "history")
        try:
            if len(History.of(record["history"]).reports) != step:
                raise ValueError("its history is not of that many steps")
            if record["format"] == 1:
                return record, _read_format_1(path / "arrays", prefix)
            with (path / _ARRAYS).open("rb") as file, np.load(file) as stored:
                return record, {n: stored[n] for n in stored if n.startswith(prefix)}
        except (FileNotFoundError, TypeError, *_DAMAGE) as error:
            cause = str(error).partition("\n")[0][:120]
            raise ValueError(
                f"{str(path)!r} is damaged ({cause}): remove it to go on without it"
            ) from error

    def discard(self, steps: list[int]) -> None:
        """What a user has put in one stays, in step-N-kept, since a run may need the name again."""
        for path in map(self.path, steps):
            # Finder leaves this in a folder that it has shown.
            if set(os.listdir(path)) <= {*_PARTS, ".DS_Store"}:
                files.discard(path)
                continue
            kept = path
            while os.path.lexists(kept):
                kept = kept.with_name(f"{kept.name}-kept")
            for part in _parts_in(path.rename(kept)):
                files.discard(part)

    def discard_old_drafts(self) -> None:
        for path in self.folder.glob("step-*"):
            if _OLD_DRAFT.fullmatch(path.name):
                files.discard(path)


def _parts_in(checkpoint: Path) -> list[Path]:
    return [checkpoint / name for name in _PARTS if (checkpoint / name).exists()]


def _holds(path: Path, arrays: dict[str, np.ndarray]) -> bool:
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return all(np.array_equal(stored[n], a, equal_nan=True) for n, a in arrays.items())
    except _DAMAGE:
        return False


def _read_format_1(folder: Path, prefix: str) -> dict[str, np.ndarray]:
    """Orbax wrote these. Under a path with glob characters, it left out the index that it reads."""
    import tensorstore

    base = {"driver": "file", "path": f"{folder.resolve()}/ocdbt.process_0/"}
    arrays = {}
    for entry in json.loads((folder / "_METADATA").read_bytes())["tree_metadata"].values():
        keys = [level["key"] for level in entry["key_metadata"]]
        if (name := "/".join(keys)).startswith(prefix):
            place = {"driver": "ocdbt", "base": base, "path": ".".join(keys)}
            stored = tensorstore.open({"driver": "zarr", "kvstore": place}, read=True).result()
            arrays[name] = stored.read().result()
    return arrays
