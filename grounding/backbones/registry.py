"""Loads a backbone by name."""

import logging
from functools import cache
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field

from grounding.backbones.base import Backbone
from grounding.backbones.owlvit.backbone import OwlViT
from grounding.backbones.papers import AnchorBackbone, GloVe, ProposalBackbone
from grounding.storage.settings import TIMM_NAME, FrozenConfig
from grounding.utils.timing import log_duration

_logger = logging.getLogger(__name__)


class BackboneConfig(FrozenConfig):
    name: Literal["owlvit", "owlvit-float32", "owlvit-published", "regions", "anchors"] = "owlvit"
    """`regions` is the backbone of the G³raphGround paper, and `anchors` that of the LSPN paper."""
    cnn: str = Field(default="vgg16.tv_in1k", pattern=TIMM_NAME)
    """The timm model that computes the features of `regions`."""
    glove: str | None = None
    """A word vector file for `regions` and `anchors`. Without it, they use OWL-ViT's token embeddings."""


@cache
def load_backbone(config: BackboneConfig, device: torch.device) -> Backbone:
    """Return the one instance for `config` and `device`, which all models share."""
    with log_duration(_logger, "Loaded the backbone '%s' on %s", config.name, device):
        return _create_backbone(config, device)


def _create_backbone(config: BackboneConfig, device: torch.device) -> Backbone:
    if config.name == "owlvit":
        return OwlViT(device)
    if config.name in ("owlvit-float32", "owlvit-published"):
        return OwlViT(device, use_published_grid=config.name == "owlvit-published", precision="float32")
    word_vectors = (
        GloVe(Path(config.glove).expanduser()) if config.glove else load_backbone(BackboneConfig(), device)
    )
    if config.name == "anchors":
        return AnchorBackbone(word_vectors, device)
    return ProposalBackbone(load_backbone(BackboneConfig(), device), word_vectors, config.cnn)
