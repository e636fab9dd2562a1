"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from jax_metal_ops import files
from jax_metal_ops.models.extra import require

_RESULTS = ("model", "adapter")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve_folder(
    folder_or_hub_id: str | os.PathLike[str],
    revision: str | None,
    patterns: Sequence[str],
    optional: Sequence[str] = (),
) -> Path:
    """The folder itself, or for an id "owner/name" a cached copy of its files that match.

    Where the hub cannot be reached, the cache may lack the `optional` files.
    """
    if not isinstance(folder_or_hub_id, str | os.PathLike):
        raise TypeError(f"expected a folder or a hub id, got {type(folder_or_hub_id).__name__}")
    name = os.fspath(folder_or_hub_id)
    if not name:
        raise ValueError("expected a folder or a hub id, got an empty name")
    folder = files.user_path(name)
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"revision {revision!r} needs a hub id, but {name} is a folder")
        return folder.resolve()
    if folder.exists():
        raise NotADirectoryError(f"{name} is a file: give a folder, such as the one that holds it")
    if not _HUB_ID.fullmatch(name):
        raise FileNotFoundError(f"{name} is neither a folder nor a hub id of the form owner/name")
    hub = require("huggingface_hub")
    try:
        wanted = [*patterns, *optional]
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=wanted))
    except Exception as error:  # The client's errors share no narrower class.
        if optional and isinstance(
            error, require("huggingface_hub.errors").LocalEntryNotFoundError
        ):
            return resolve_folder(name, revision, patterns)
        reason = " ".join(str(error).split())
        raise OSError(f"{name} is no folder, and the hub did not give it: {reason}") from error


def wrong_folder_hint(folder: Path) -> str:
    """A sentence to follow an error, if `folder` is a run's or an adapter's. Otherwise nothing."""
    if (folder / "adapter_config.json").exists():
        return ". It holds an adapter: load its base model, with this as the adapter"
    if not (folder / "run.json").exists():
        return ""
    saved = [f"its {name} is {folder / name}" for name in _RESULTS if (folder / name).is_dir()]
    return f". It holds a run: {' and '.join(saved) or 'no model or adapter has been saved there'}"
