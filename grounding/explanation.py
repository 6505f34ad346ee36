"""The intermediate values of the forward pass behind a `Result`, as NumPy arrays.

Sizes: P nodes of `graph` (the phrases, then the context), N regions, K candidates for a node, E edges.
A region is one patch of the backbone's grid with the box that it predicts. Boxes are (x1, y1, x2, y2) in
pixels of the upright, full-size image.
"""

from dataclasses import dataclass

import numpy as np

from grounding.language.graph import CaptionGraph, Span


@dataclass(frozen=True)
class Propagation:
    """LSPN's maps at each node's candidates, averaged over the channels."""

    enhance: np.ndarray
    """(P, K) S, the gate from the phrase alone."""
    relational: np.ndarray
    """(P, K) R at the last step, the gate from its relations; zero for a node without edges."""
    combined: np.ndarray
    """(P, K) C at the last step."""
    edges: np.ndarray
    """(E, 2) the subject and object of each edge that carried messages."""
    to_subject: np.ndarray | None
    """(E, K) each edge's message over its subject's candidates; `None` if none was sent."""
    to_object: np.ndarray | None
    """(E, K) the same over its object's candidates."""


@dataclass(frozen=True)
class Explanation:
    graph: CaptionGraph
    region_boxes: np.ndarray
    """(N, 4) the box that each patch predicts."""
    patch_boxes: np.ndarray
    """(N, 4) the image area of each patch."""
    backbone_scores: np.ndarray
    """(P, N) the sigmoid of the backbone's mean logit over the node's three queries."""
    candidates: np.ndarray
    """(P, K) the indices of the regions that the graph network scored, not sorted by score."""
    candidate_boxes: np.ndarray
    """(P, K, 4) their refined boxes."""
    backbone_shares: np.ndarray
    """(P, K) the softmax of the backbone's logits over the candidates."""
    scores: np.ndarray
    """(P, K) the softmax of the fusion scores (LSPN's confidence) over the candidates."""
    instance_scores: np.ndarray
    """(P, K) the probability that a candidate is one of the node's instances."""
    weights: np.ndarray
    """(P, N) the final weight of each region: `scores` for a node with one box, and otherwise the instance
    probability. Zero for a region that was not scored."""
    is_class_name: np.ndarray
    """(P,) true for a node that was detected as a class name. Its rows of the graph network's arrays are
    zero, and each of its boxes except the best must reach the threshold."""
    plural_scores: np.ndarray
    """(P,) β: the probability, from the text alone, that the node refers to several objects."""
    count_scores: np.ndarray
    """(P, M) the probability of 1, 2, ... M boxes, given the image."""
    predicted_boxes: tuple[np.ndarray, ...]
    """For each node, (n, 4) boxes, best first, before the threshold."""
    box_scores: tuple[np.ndarray, ...]
    """For each node, the (n,) probability that each of `predicted_boxes` is an instance."""
    noun_presence: np.ndarray
    """(P,) the probability that the image contains the noun, regardless of colors and relations."""
    presence: np.ndarray
    """(P,) `noun_presence` times the probability that the node's colors and negations hold and its whole
    is present. Zero for a negated node, a non-visual node and a non-English caption."""
    certainty: np.ndarray
    """(P,) the probability that the box is correct, given presence. A phrase's score is their product."""
    color_scores: np.ndarray | None = None
    """(P, len(COLOURS)) the probability of each color in the predicted boxes. `None` for a grayscale image,
    and for a caption without colors."""
    color_claim_scores: tuple[np.ndarray, ...] | None = None
    """For each node, the probability that each of its `colours` holds. `None` with `color_scores`."""
    relation_scores: np.ndarray | None = None
    """For each of `graph.relations`, the probability that it holds for its subject's boxes; NaN if it
    carried no message."""
    modifier_logits: dict[Span, float] | None = None
    """For each verb and adjective, by span: its logit for its node's boxes, against other such words."""
    detections: tuple[np.ndarray, ...] | None = None
    """For each node, (n, 2): the score and normalized area of the region head's top detections."""
    attention: np.ndarray | None = None
    """(P, K) G³raphGround's α. A region has the same α for every node."""
    adjacency: np.ndarray | None = None
    """(P, P) G³raphGround's edge weights A; zero on the diagonal and for a cut edge."""
    propagation: Propagation | None = None
    steps: tuple[np.ndarray, ...] | None = None
    """For each node, (S, K) softmaxes over the candidates: the prior, then the distribution before each
    step of messages between phrases."""
    off: frozenset[str] = frozenset()
    """The disabled components."""
    line_indices: np.ndarray | None = None
    """(P,) for independent phrases, the line of each node. Each line had its own graph."""
