"""Has glibc give large buffers back."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 512 * 1024
"""Above the 256 KiB that asyncio takes for every read."""


def keep_small() -> None:
    """Left alone, glibc raises its thresholds to the largest buffer yet, and one large table leaves 10 MiB behind."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_TRIM_THRESHOLD, 2 * _LARGE_BYTES)
