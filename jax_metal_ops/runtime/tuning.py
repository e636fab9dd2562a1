"""The tiles that `bench --tune` found fastest on this device, and the file that keeps them."""

import dataclasses
import functools
import hashlib
import json
import os
import platform
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax

from jax_metal_ops._version import VERSION
from jax_metal_ops.files import write_file
from jax_metal_ops.msl.cache import cache_folder, make_cache_folder
from jax_metal_ops.runtime.executors import device_name
from jax_metal_ops.runtime.target import Tuned

VARIABLE = "JAX_METAL_OPS_TUNING"
_ADVICE = "'jax-metal-ops bench --tune' writes it anew, and 'bench --forget-tuning' removes it"
# Many times the size of a real file.
_MOST_BYTES = 2**16

T = TypeVar("T")


def label(tiles: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in dataclasses.asdict(tiles).items())


@dataclass(frozen=True)
class Tunable(Generic[T]):
    """An entry of a tile table, which is a dataclass, and a function that lists its candidates."""

    name: str
    default: T
    neighbours: Callable[[T], Iterable[T]]

    def candidates(self) -> dict[str, T]:
        return {
            label(tiles): tiles for tiles in self.neighbours(self.default) if tiles != self.default
        }

    def choose(self, tuned: Tuned) -> T:
        """A file only names a candidate, so no size in it can reach a shader."""
        if (winner := dict(tuned).get(self.name)) is None:
            return self.default
        if winner not in (candidates := self.candidates()):
            _warn(f"the tuning file names no known candidate for {self.name}")
        return candidates.get(winner, self.default)


def _warn(problem: str) -> None:
    message = f"jax-metal-ops: {problem}, so default tiles are used. {_ADVICE}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _identity(executor: str) -> dict[str, str]:
    if executor == "cuda":
        device = jax.local_devices(backend="cuda")[0].device_kind
    else:
        device = device_name() if executor == "metal" else platform.machine()
    return {"implementation": executor, "device": device, "version": VERSION}


def folder() -> Path:
    return cache_folder() / "tuning"


def path_for(executor: str) -> Path:
    digest = hashlib.sha256(json.dumps(_identity(executor)).encode()).hexdigest()
    return folder() / f"{executor}-{digest[:16]}.json"


@functools.cache
def saved(executor: str) -> Tuned:
    """Read once, so that a process keeps to one set of tiles."""
    if not os.path.isdir(folder()):
        return ()
    path = path_for(executor)
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
        winners = content.pop("tiles")
        if content == _identity(executor) and all(isinstance(x, str) for x in winners.values()):
            return tuple(sorted(winners.items()))
        _warn(f"{path} is not this device's and this version's tuning")
    except FileNotFoundError:
        pass
    except OSError as error:
        _warn(f"{path} cannot be read ({error.strerror})")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        _warn(f"{path} is corrupt")
    return ()


def is_on() -> bool:
    if (setting := os.environ.get(VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} must be 0 or 1, got {setting!r}")
    return setting != "0"


def tuned_for(executor: str) -> Tuned:
    return saved(executor) if is_on() else ()


def save(executor: str, winners: Mapping[str, str]) -> None:
    text = json.dumps({**_identity(executor), "tiles": dict(winners)}, indent=2)
    make_cache_folder()
    folder().mkdir(exist_ok=True)
    write_file(path_for(executor), text)
    saved.cache_clear()


def forget() -> list[Path]:
    """Removes the tuning of every device and version, and returns the files."""
    paths = sorted(folder().glob(f"*-{'[0-9a-f]' * 16}.json"))
    for path in paths:
        path.unlink()
    saved.cache_clear()
    return paths
