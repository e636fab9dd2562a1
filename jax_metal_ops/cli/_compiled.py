"""Keeps what XLA compiles for a command, so that its next run compiles nothing."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jax_metal_ops.cli.usage import UsageError
from jax_metal_ops.msl.cache import cache_folder, evict, make_cache_folder, size_limit

_ENTRY = re.compile(r".*-[0-9a-f]{64}-cache")
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def repairs_cache(warning: Any) -> bool:
    """JAX writes in place and never again, so an entry that a kill cut short must be removed."""
    folder = cache_folder() / "xla"
    found = _UNREADABLE.match(str(warning))
    if not found or jax.config.values["jax_compilation_cache_dir"] != str(folder):
        return False
    # The warning names the function, and not the entry.
    for entry in folder.glob(f"{found[1]}-*-cache"):
        entry.unlink(missing_ok=True)
    return True


def _usable_folder() -> str | None:
    folder = cache_folder() / "xla"
    try:
        limit = size_limit()
        make_cache_folder()
        folder.mkdir(exist_ok=True, mode=0o700)
        # JAX's own limit reads the whole folder for each entry that it writes.
        evict(folder, limit, _ENTRY)
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError:
        return None
    return str(folder) if limit and os.access(folder, os.W_OK) else None


@contextlib.contextmanager
def persistent_cache() -> Iterator[None]:
    """A cache that the user has set up is left as it is."""
    if jax.config.values["jax_compilation_cache_dir"] or not (folder := _usable_folder()):
        yield
        return
    settings = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}

    def apply(values: dict) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        reset_cache()

    def show(message: Any, *details: Any, usual: Any = warnings.showwarning, **more: Any) -> None:
        if not repairs_cache(message):
            usual(message, *details, **more)

    apply(settings)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        apply(before)
