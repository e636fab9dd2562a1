"""The installed release."""

import importlib.metadata

try:
    VERSION = importlib.metadata.version("jax-metal-ops")
except importlib.metadata.PackageNotFoundError:
    VERSION = "not installed"
