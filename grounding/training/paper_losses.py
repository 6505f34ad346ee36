"""The losses as the two papers define them. Each term is a sum over phrases."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce_with_logits
from torch.nn.functional import cross_entropy, normalize

from grounding.modeling.g3raphground import G3raphGround
from grounding.modeling.inputs import ModelInputs, TokenSequences
from grounding.modeling.layers import select_rows
from grounding.modeling.outputs import ModelOutput
from grounding.training.config import DEFAULT_LOSS_WEIGHTS, HYPERPARAMETERS, LossWeights
from grounding.training.targets import Targets
from grounding.utils.boxes import box_iou, encode_offsets, pairwise_box_iou


def sample_regions(ious: Tensor) -> tuple[Tensor, Tensor]:
    """G³raphGround §4.1: return (T, K) masks of positives (IoU 0.7, or else 0.5) and random negatives."""
    is_positive = torch.where((ious > 0.7).any(1, keepdim=True), ious > 0.7, ious > 0.5)
    random_ranks = (torch.rand_like(ious) + (ious > 0.5)).argsort(1).argsort(1)
    negative_counts = HYPERPARAMETERS.negatives_per_positive * is_positive.sum(1, keepdim=True)
    return is_positive, (random_ranks < negative_counts) & (ious <= 0.5)


def compute_g3raphground_losses(
    inputs: ModelInputs, output: ModelOutput, targets: Targets, weights: LossWeights = DEFAULT_LOSS_WEIGHTS
) -> dict[str, Tensor]:
    """G³raphGround Eq. 10."""
    phrases = targets.phrase_indices
    ious = pairwise_box_iou(output.graph_output.candidates.boxes[phrases], targets.boxes).amax(2)
    is_positive, is_negative = sample_regions(ious)
    is_sampled = is_positive | is_negative
    logits = select_rows(output.instance_logits, phrases)
    decision_losses = bce_with_logits(logits, is_positive.float(), reduction="none") * is_sampled
    is_plural = targets.is_plural.float()
    return {
        "decisions": (decision_losses.sum(1) / is_sampled.sum(1).clamp(min=1)).sum(),
        "count": weights.count * bce_with_logits(output.plural_logits[phrases], is_plural, reduction="sum"),
    }


def compute_lspn_losses(
    inputs: ModelInputs, output: ModelOutput, targets: Targets, weights: LossWeights = DEFAULT_LOSS_WEIGHTS
) -> dict[str, Tensor]:
    """LSPN Eq. 8, at the anchor that has the highest IoU with the enclosing box."""
    phrases, anchors = targets.phrase_indices, output.graph_output.candidates.boxes
    best_indices = box_iou(anchors[phrases], targets.enclosing_boxes[:, None]).argmax(1)
    target_offsets = encode_offsets(anchors[phrases, best_indices], targets.enclosing_boxes)
    errors = output.offsets[phrases, best_indices] - target_offsets
    return {
        "confidence": cross_entropy(select_rows(output.logits, phrases), best_indices, reduction="sum"),
        "regression": weights.regression * errors.abs().mean(1).sum(),
    }


def compute_margin_ranking_loss(text_embeddings: Tensor, visual_embeddings: Tensor) -> Tensor:
    """G³raphGround Eq. 9 for (T, width) matching pairs. Every other row is a contrastive sample."""
    similarities = normalize(text_embeddings) @ normalize(visual_embeddings).T
    matching, margin = similarities.diagonal(), HYPERPARAMETERS.ranking_margin
    hinges = (margin - matching[None] + similarities).relu() + (
        margin - matching[:, None] + similarities
    ).relu()
    return (hinges.sum() - hinges.diagonal().sum()) / max(1, len(text_embeddings) - 1)


class PretrainingLoss(nn.Module):
    """G³raphGround's two stages before joint training. Checkpoints do not include the decoder."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.output_proj = nn.Linear(width, width)

    def compute_autoencoder_losses(self, graph: G3raphGround, inputs: ModelInputs) -> dict[str, Tensor]:
        """Stage 1: reconstruct the tokens from the outputs of the phrase and caption encoders."""
        token_embeddings, text = graph.text_projection(inputs.text)[0], inputs.text
        return {
            "phrase_tokens": self._compute_token_loss(token_embeddings, graph.phrase_encoder, text.phrases),
            "caption_tokens": self._compute_token_loss(
                token_embeddings, graph.caption_encoder, text.captions
            ),
        }

    def _compute_token_loss(
        self, token_embeddings: Tensor, encoder: nn.Module, sequences: TokenSequences
    ) -> Tensor:
        tokens, lengths = sequences.token_indices, sequences.lengths.to(token_embeddings.device)[:, None]
        shifted_inputs = nn.functional.pad(select_rows(token_embeddings, tokens[:, :-1]), (0, 0, 1, 0))
        with torch.autocast(token_embeddings.device.type, enabled=False):
            states = self.decoder(shifted_inputs.float(), encoder(token_embeddings, sequences)[0][None])[0]
        # The softmax is over the batch's tokens, since one over all of GloVe would dominate the run time.
        losses = cross_entropy((self.output_proj(states) @ token_embeddings.T).mT, tokens, reduction="none")
        valid_mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths
        return (losses * valid_mask / lengths).sum()

    def compute_alignment_losses(
        self, graph: G3raphGround, inputs: ModelInputs, targets: Targets
    ) -> dict[str, Tensor]:
        """Stage 2: align regions with phrases and images with captions. The text encoders are frozen."""
        phrases, regions, captions, images = graph.encode(inputs, frozenset())
        image_indices = inputs.text.phrase_image[targets.phrase_indices]
        region_indices = pairwise_box_iou(inputs.images.boxes[image_indices], targets.boxes).amax(2).argmax(1)
        return {
            "regions": compute_margin_ranking_loss(
                phrases[targets.phrase_indices].detach(), regions[image_indices, region_indices]
            ),
            "images": compute_margin_ranking_loss(
                captions.detach(), select_rows(images, inputs.text.caption_image)
            ),
        }
