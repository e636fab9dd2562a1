"""The installed release."""

import importlib.metadata

VERSION = importlib.metadata.version("jax-metal-ops")
