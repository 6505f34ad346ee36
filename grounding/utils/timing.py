"""Logs how long a step takes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def log_duration(logger: logging.Logger, message: str, *arguments: object) -> Iterator[None]:
    """Log `message % arguments` with the block's duration at INFO level, unless the block raises."""
    start = time.perf_counter()
    yield
    logger.info(f"{message} in %.2f s", *arguments, time.perf_counter() - start)
