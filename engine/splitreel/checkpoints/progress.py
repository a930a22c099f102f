"""Shows how far the download or the loading of a model has come."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from splitreel.units import in_decimal_units

log = logging.getLogger(__name__)

LOG_EVERY_SECONDS = 15.0


@contextlib.contextmanager
def byte_progress(task: str, total: int, done: int = 0, bar_allowed: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts more bytes as done. A terminal shows a bar, and a log gets a line now and then."""
    hidden, logged, logged_at = not (bar_allowed and sys.stderr.isatty()), done, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, logged, logged_at
        done, seconds = done + size, time.monotonic() - logged_at
        bar.update(size)
        if hidden and seconds >= LOG_EVERY_SECONDS:
            log.info(
                "%s: %s of %s, at %s/s", task, *map(in_decimal_units, (done, total, max(0, done - logged) / seconds))
            )
            logged, logged_at = done, time.monotonic()

    with tqdm(desc=task, total=total, initial=done, unit="B", unit_scale=True, delay=1, disable=hidden) as bar:
        yield advance
