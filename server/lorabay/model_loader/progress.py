"""Shows in the log that a slow load is advancing."""

import time

from loguru import logger

from lorabay.model_loader.tensors import CheckpointTensors

INTERVAL_S = 5.0


class LoadProgress:
    """Logs how much of a checkpoint has been read. A quick load logs nothing."""

    def __init__(self, tensors: CheckpointTensors) -> None:
        self._tensors = tensors
        self._last_logged = time.monotonic()

    def update(self) -> None:
        now = time.monotonic()
        if now - self._last_logged >= INTERVAL_S:
            self._last_logged = now
            logger.info("Loading the weights: {:.0%}", self._tensors.fraction_read())
