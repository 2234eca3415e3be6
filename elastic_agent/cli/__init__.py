"""The `resilient` command. Only `run`, `doctor` and `check-gpus` import torch."""
