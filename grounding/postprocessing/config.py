"""The thresholds of post-processing. The fitted ones are in `calibration.Calibration`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PostprocessConfig:
    # Decoding a caption's phrases.
    temperature: float = 1.6
    """Softens the hypothesis distribution, which the ranking loss leaves overconfident."""
    probability_weight: float = 0.25
    """The weight of a hypothesis's own probability, which breaks ties in agreement."""
    min_vote_iou: float = 0.3
    """A candidate with at most this IoU has no weight in box voting."""
    min_relative_score: float = 0.1
    """A detection below this fraction of the top detection's score is not counted as an instance."""
    min_group_member_score: float = 0.25
    """The score that a detection needs to replace a group's single box."""
    min_group_overlap: float = 0.7
    """The fraction of such a detection inside the group's box, and the IoU of their union with it."""

    # Assigning different boxes to distinct phrases.
    conflict_iou: float = 0.7
    """Above this IoU, two phrases have the same box."""
    reassignment_iou: float = 0.6
    """A reassigned phrase's new box has a lower IoU than this with the other phrase's."""
    swap_margin: float = 1.5
    """The lead in presence logits with which a phrase takes the box of an exclusive phrase."""

    # Presence.
    exclusion_penalty: float = 3.5
    """In logits, for a phrase left with a low-scoring box. Finite, as two people can fill one box."""
    whole_presence_bonus: float = 1.25
    """In logits, for a part whose whole is present. Fitted on true and impossible parts in COCO val."""
    class_presence_bias: float = 0.4
    """In logits, for class names: users request present classes more often than training does."""

    # Detecting class names.
    nms_iou: float = 0.45
    max_boxes_per_class: int = 100
    min_box_score: float = 0.002
    """A box with a lower score is dropped, unless it is the best of its class."""
    competition_iou: float = 0.7
    """Above this IoU, boxes of two mutually exclusive classes compete."""
    min_competing_score: float = 0.05
    max_competing_boxes: int = 1500

    # Claims.
    supported_threshold: float = 0.5
    contradicted_threshold: float = 0.15
    """A claim between this and `supported_threshold` is unchecked."""
    unchecked_score: float = 0.8
    """The prior of a claim that the model cannot evaluate."""
    max_counted_instances: int = 24
    min_counted_area: float = 0.2
    """An upper bound on a count ignores detections below this fraction of the top detection's area."""


DEFAULT_POSTPROCESS_CONFIG = PostprocessConfig()
