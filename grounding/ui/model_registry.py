"""The models that the server offers: their names, and their loading."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from grounding.checkpoint import get_model_name, read_config, resolve_checkpoint
from grounding.errors import GroundingError
from grounding.grounder import Grounder
from grounding.storage.catalog import DEFAULT_MODEL, SHIPPED_MODELS
from grounding.storage.resources import CHECKPOINTS

logger = logging.getLogger(__name__)


class ModelRegistry:
    """Clients select a model by its key in `titles`, so they can never pass a path or a Hub id.

    An extra model that fails affects no other. The cause names local files, so it only goes to the log.
    """

    def __init__(self, extra_models: Sequence[str], device: torch.device) -> None:
        """`extra_models` are checkpoint directories or Hub ids, offered after the shipped models."""
        self.titles = dict(SHIPPED_MODELS)
        self.grounders: dict[str, Grounder] = {}
        """The loaded models, by name."""
        self._device = device
        self._directories = {name: CHECKPOINTS / name for name in SHIPPED_MODELS}
        extra_names = []
        for source in extra_models:
            try:
                extra_names.append(self._register_checkpoint(resolve_checkpoint(source)))
            except (GroundingError, OSError) as error:
                logger.warning("The model '%s' is not offered. %s", source, error)
        self.initial_model = extra_names[0] if extra_names else DEFAULT_MODEL
        """The name of the model that the page starts on."""

    def _register_checkpoint(self, directory: Path) -> str:
        """Return the model's name."""
        read_config(directory)
        for name, registered in self._directories.items():
            if registered.resolve() == directory.resolve():
                return name
        name = base_name = get_model_name(directory)
        suffix = 1
        while name in self.titles:
            suffix += 1
            name = f"{base_name}-{suffix}"
        self.titles[name], self._directories[name] = name, directory
        return name

    def check_names(self, names: Sequence[object]) -> None:
        if not all(isinstance(name, str) and name in self.titles for name in names):
            raise GroundingError(f"This server offers these models: {', '.join(self.titles)}.")

    def load_model(self, name: str) -> None:
        """Load the model unless it is loaded. A failed load is retried."""
        if name in self.grounders:
            return
        try:
            grounder = Grounder(self._directories[name], self._device)
        except Exception as error:
            if name in SHIPPED_MODELS:
                raise
            is_unexpected = not isinstance(error, GroundingError)
            logger.warning("The model '%s' cannot be loaded. %s", name, error, exc_info=is_unexpected)
            raise GroundingError(f"This server cannot load the model '{name}': choose another.") from error
        grounder.name = name
        self.grounders[name] = grounder

    def load_all_models(self) -> None:
        """Only a shipped model's failure raises."""
        for name in SHIPPED_MODELS:
            self.load_model(name)
        for name in self.titles:
            with suppress(GroundingError):
                self.load_model(name)
