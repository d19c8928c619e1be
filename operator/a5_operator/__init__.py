"""A Kubernetes operator and device plugin for Ascend A5 NPUs. Only `__version__` is public."""

__version__ = "0.2.0"
