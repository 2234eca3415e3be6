"""The release of torchrun-resilient that is installed. `pyproject.toml` has the number."""

from importlib import metadata

VERSION = metadata.version("torchrun-resilient")
