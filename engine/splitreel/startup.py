"""Shortens the start of Splitreel's own processes."""

import atexit
import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """Pauses garbage collection while libraries and a model load. It would take a fifth of that time for nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise Triton reports its objects as leaked.
