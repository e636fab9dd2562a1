"""How to install an optional extra, however this package itself was installed."""

import importlib.metadata
import shlex


def advice(extra: str) -> str:
    """Naming the extra's packages needs no source folder, and rebuilds nothing."""
    requirements = importlib.metadata.requires("jax-metal-ops") or []
    marker = f'; extra == "{extra}"'
    packages = [line.removesuffix(marker) for line in requirements if line.endswith(marker)]
    return f"the {extra!r} extra: run pip install {shlex.join(packages)}"
