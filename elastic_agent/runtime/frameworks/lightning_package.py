"""Finds a trainer's package: Lightning has two names, whose classes do not mix."""

import importlib
import sys
from typing import Any

_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def package_of(trainer: Any) -> Any:
    packages = map(sys.modules.get, _FABRICS)
    return next(package for package in packages if package and isinstance(trainer, package.Trainer))


def package_module(trainer: Any, module: str) -> Any:
    return importlib.import_module(f"{package_of(trainer).__name__}.{module}")


def fabric_module(trainer: Any, module: str) -> Any:
    return importlib.import_module(f"{_FABRICS[package_of(trainer).__name__]}.{module}")
