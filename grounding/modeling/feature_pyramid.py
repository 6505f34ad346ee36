"""LSPN's trained image encoder (§3.1): a timm CNN with a feature pyramid network (FPN)."""

import torch
from torch import Tensor, nn

from grounding.backbones.papers import PYRAMID_WIDTH, STRIDES, create_cnn, normalize_pixels
from grounding.errors import GroundingError


class FeaturePyramid(nn.Module):
    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        self.cnn = create_cnn(name, pretrained, features_only=True, out_indices=(-3, -2, -1))
        if tuple(self.cnn.feature_info.reduction()) != STRIDES:
            raise GroundingError(f"timm's '{name}' has no feature maps at strides 8, 16 and 32.")
        self.lateral = nn.ModuleList(nn.Conv2d(c, PYRAMID_WIDTH, 1) for c in self.cnn.feature_info.channels())
        self.smooth = nn.ModuleList(nn.Conv2d(PYRAMID_WIDTH, PYRAMID_WIDTH, 3, padding=1) for _ in STRIDES)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map (I, 3, H, W) uint8 to (I, N, PYRAMID_WIDTH): fine to coarse, repeated for three anchors."""
        self.cnn.eval()  # Batch statistics would make an image's output depend on the rest of the batch.
        levels = self.cnn(normalize_pixels(pixels))
        maps = [lateral(level) for lateral, level in zip(self.lateral, levels, strict=True)]
        for level in (1, 0):
            maps[level] = maps[level] + nn.functional.interpolate(maps[level + 1], scale_factor=2)
        features = torch.cat(
            [smooth(level).flatten(2) for smooth, level in zip(self.smooth, maps, strict=True)], 2
        )
        return features.mT.repeat_interleave(3, 1)
