"""Keeps compiled kernels on disk, by the content that made them."""

import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """It still starts with `~` if the user has no home folder, as in some containers."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax-metal-ops")
    return Path(os.path.expanduser(os.environ.get("JAX_METAL_OPS_CACHE") or default))


@functools.cache
def _translator_digest() -> str:
    """Covers the rewriter and its headers, which shape a binary as much as the source does."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cached(inputs: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk if these inputs have been built before."""
    key = "\0".join([_translator_digest(), *inputs]).encode(errors="surrogatepass")
    path = cache_folder() / hashlib.sha256(key).hexdigest()
    if (image := _read(path)) is None:
        image = build()
        _write(path, image)
    return image


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, image = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return image if hashlib.sha256(image).digest() == digest else None


def write_in_cache(path: Path, content: bytes) -> None:
    """Writes a file in the cache folder, or in a folder inside it."""
    if path.parts[0] == "~":
        raise OSError(None, "there is no home folder")
    # It holds code that is loaded, so it is private to its owner.
    cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
    path.parent.mkdir(exist_ok=True)
    # Renamed into place, so that another process never reads half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder) / path.name
        partial.write_bytes(content)
        partial.replace(path)


def _write(path: Path, image: bytes) -> None:
    try:
        write_in_cache(path, hashlib.sha256(image).digest() + image)
    except OSError as error:
        warnings.warn(
            f"compiled kernels cannot be kept in {path.parent} ({error.strerror}); "
            "set JAX_METAL_OPS_CACHE to a writable folder",
            stacklevel=1,
        )
