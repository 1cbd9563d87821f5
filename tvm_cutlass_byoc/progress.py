"""Says which step a compile is in, through the logger `tvm_cutlass_byoc` at the level INFO."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGER = logging.getLogger(__package__)


@contextmanager
def step(name: str) -> Iterator[None]:
    _LOGGER.info("%s ...", name.capitalize())
    start = time.monotonic()
    yield
    took = {name: time.monotonic() - start}
    _LOGGER.info("%s took %.1f s.", name.capitalize(), took[name], extra={"took": took})


def say(message: str) -> None:
    _LOGGER.info(message)


@contextmanager
def printing() -> Iterator[Counter[str]]:
    """Prints each step as it starts, to the standard error. Yields the seconds of each by name."""
    seconds: Counter[str] = Counter()

    def is_start(record: logging.LogRecord) -> bool:
        seconds.update(took := getattr(record, "took", {}))
        return not took

    handler, level = logging.StreamHandler(sys.stderr), _LOGGER.level
    handler.addFilter(is_start)
    _LOGGER.addHandler(handler)
    _LOGGER.setLevel(logging.INFO)
    try:
        yield seconds
    finally:
        _LOGGER.setLevel(level)
        _LOGGER.removeHandler(handler)
