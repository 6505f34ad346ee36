"""The complete model: the region head, a graph network, the prediction head and the presence head."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from grounding.backbones.base import ImageEmbedding
from grounding.modeling.config import ModelConfig, Switch
from grounding.modeling.feature_pyramid import FeaturePyramid
from grounding.modeling.g3raphground import G3raphGround
from grounding.modeling.inputs import ModelInputs, PresenceFeatures
from grounding.modeling.lspn import LSPN
from grounding.modeling.outputs import ModelOutput
from grounding.modeling.prediction_head import PredictionHead
from grounding.modeling.presence import PresenceHead, override_taught_presence
from grounding.modeling.region_head import RegionFeatures, RegionFeaturesByImage, RegionHead

_ALWAYS_PRESENT_LOGIT = 20.0


class GroundingModel(nn.Module):
    def __init__(self, config: ModelConfig, patch_dim: int, text_dim: int, pretrained: bool = False) -> None:
        """`pretrained` downloads the initial weights of `config.cnn`."""
        super().__init__()
        self.config = config
        self.pyramid = None if config.cnn is None else FeaturePyramid(config.cnn, pretrained)
        network = G3raphGround if config.name == "g3raphground" else LSPN
        self.graph: G3raphGround | LSPN = network(config, patch_dim, text_dim)
        self.head = PredictionHead(config)
        self.presence_head = None
        if "presence" not in config.off:
            self.presence_head = PresenceHead(
                patch_dim, text_dim, config.width, 2 * config.dropout, config.use_region_head
            )
        self.region_head = RegionHead(config, patch_dim, text_dim) if config.use_region_head else None

    def forward(
        self,
        inputs: ModelInputs,
        off: frozenset[Switch] = frozenset(),
        region_features: RegionFeaturesByImage | None = None,
        patches: Tensor | None = None,
    ) -> ModelOutput:
        """`off` disables components for this call, in addition to `config.off`.

        `region_features` and `patches` are the text-independent outputs of `compute_region_features` and
        `graph.project_patches`. They are computed here unless the caller has them.
        """
        off |= self.config.off
        if self.pyramid is not None:
            features = self.pyramid(inputs.images.pixels)
            images = replace(inputs.images, patch_features=features, global_features=features.mean(1))
            inputs = replace(inputs, images=images)
        region_output = None
        if self.region_head is not None:
            region_features = region_features or self.compute_region_features(inputs)
            region_output = self.region_head(inputs, region_features, use_colors="colors" not in off)
        presence_logits = torch.full_like(inputs.backbone_logits[:, 0, 0], _ALWAYS_PRESENT_LOGIT)
        if self.presence_head is not None:
            presence_logits = self.presence_head(
                inputs.presence_features, region_output and region_output.presence_logits
            )
        presence_logits = override_taught_presence(presence_logits, inputs.presence_features)
        graph_output = self.graph(inputs, off, region_output, patches)
        return self.head(inputs, graph_output, presence_logits, off, region_output)

    def compute_region_features(self, inputs: ModelInputs) -> dict[ImageEmbedding, RegionFeatures]:
        """Run the region head's text-independent layers, with colors only where a caption has one."""
        if self.region_head is None:
            return {}
        images = inputs.presence_features.class_queries.images
        color_indices = inputs.text.phrase_image[inputs.constraints.colors.phrase_indices].tolist()
        needs_colors = {images[index] for index in color_indices}
        return {
            image: self.region_head.compute_region_features(image, image in needs_colors) for image in images
        }

    def predict_presence(self, features: PresenceFeatures, region_features: RegionFeaturesByImage) -> Tensor:
        """Return (P,) presence logits without the graph network. Missing `region_features` are computed."""
        assert self.presence_head is not None
        if self.region_head is None:
            return self.presence_head(features, None)
        by_image = {
            image: region_features.get(image)
            or self.region_head.compute_region_features(image, with_colors=False)
            for image in features.class_queries.images
        }
        detections = self.region_head.detect_instances(features.class_queries, by_image)
        return self.presence_head(features, detections.presence_logits)
