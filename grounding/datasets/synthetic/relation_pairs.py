"""Derives relations from labeled boxes: which instances of a noun satisfy a relation, and which do not.

Each predicate returns `None` for an ambiguous instance, and then the relation yields no pair. Boxes are
tuples, since tensors are slow for one pair at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grounding.datasets.synthetic.config import SYNTHETIC_CONFIG
from grounding.language.graph import RelationType
from grounding.language.word_lists import make_word_set
from grounding.result import Box

InstancesByNoun = dict[str, list[Box]]

WORN_CLASSES = make_word_set("tie backpack") | {"baseball glove"}
HELD_CLASSES = make_word_set("""
    umbrella handbag suitcase frisbee bottle cup fork knife spoon banana apple sandwich donut
    remote book scissors toothbrush laptop kite pizza surfboard
""") | {"cell phone", "tennis racket", "baseball bat", "wine glass", "hot dog", "teddy bear", "hair drier"}
_RIDDEN_CLASSES = make_word_set("horse bicycle motorcycle skateboard snowboard skis elephant")
_SURFACE_CLASSES = make_word_set("bed couch bench chair") | {"dining table"}
_CONTAINER_CLASSES = make_word_set(
    "bowl cup vase sink refrigerator oven microwave suitcase car bus truck boat train"
)
_DIRECTIONS: dict[RelationType, tuple[int, int]] = {
    "left": (0, -1),
    "right": (0, 1),
    "above": (1, -1),
    "below": (1, 1),
}
"""The axis (0 for x, 1 for y) and the sign of each direction."""


@dataclass(frozen=True)
class Landmark:
    """The object of a relation. `boxes` is empty if it is absent."""

    noun: str
    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class RelationPair:
    """The instances of `noun`, split by whether they have the relation `link` to `landmarks`."""

    noun: str
    link: RelationType
    landmarks: tuple[Landmark, ...]
    """Two for "between", and otherwise one."""
    positives: tuple[Box, ...]
    negatives: tuple[Box, ...]

    @property
    def is_contrastive(self) -> bool:
        return bool(self.positives and self.negatives)


def find_relation_pairs(instances: InstancesByNoun, noun: str, landmark_noun: str) -> Iterator[RelationPair]:
    """Yield every unambiguous relation of the instances of `noun` to those of `landmark_noun`."""
    subjects, landmark_boxes = instances[noun], instances[landmark_noun]

    def split_subjects(
        link: RelationType, truth_values: Sequence[bool | None], boxes: list[Box] = landmark_boxes
    ) -> Iterator[RelationPair]:
        if None not in truth_values:
            positives = tuple(box for box, is_true in zip(subjects, truth_values, strict=True) if is_true)
            negatives = tuple(box for box, is_true in zip(subjects, truth_values, strict=True) if not is_true)
            yield RelationPair(noun, link, (Landmark(landmark_noun, tuple(boxes)),), positives, negatives)

    if _can_possess(noun, landmark_noun):
        owners = [_find_owner(box, subjects) for box in landmark_boxes]
        if None not in owners:
            owned_boxes = [box for box, owner in zip(landmark_boxes, owners, strict=True) if owner]
            yield from split_subjects(
                "has", [box in owners for box in subjects], owned_boxes or landmark_boxes
            )
    if len(landmark_boxes) > 1:
        return
    (landmark,) = landmark_boxes
    for direction in _DIRECTIONS:
        yield from split_subjects(direction, [_is_in_direction(box, landmark, direction) for box in subjects])
    yield from split_subjects("near", [_is_near(box, landmark) for box in subjects])
    yield from split_subjects("front", [_is_in_front(box, landmark) for box in subjects])
    yield from split_subjects("behind", [_is_in_front(landmark, box) for box in subjects])
    if landmark_noun in _SURFACE_CLASSES | _CONTAINER_CLASSES:
        is_inside = [_is_inside(box, landmark) for box in subjects]
        yield from split_subjects("on" if landmark_noun in _SURFACE_CLASSES else "inside", is_inside)
    if len(subjects) > 1:
        yield from _find_distance_pairs(noun, subjects, Landmark(landmark_noun, (landmark,)))


def _find_distance_pairs(noun: str, subjects: list[Box], landmark: Landmark) -> Iterator[RelationPair]:
    (landmark_box,) = landmark.boxes
    by_distance = sorted(subjects, key=lambda box: _compute_center_distance(box, landmark_box))
    rankings: dict[RelationType, list[Box]] = {"nearest": by_distance, "farthest": by_distance[::-1]}
    for link, ranking in rankings.items():
        nearer, farther = sorted(ranking[:2], key=by_distance.index)
        min_distance = SYNTHETIC_CONFIG.min_distance_ratio * _compute_center_distance(nearer, landmark_box)
        do_gaps_agree = _compute_gap(farther, landmark_box) >= _compute_gap(nearer, landmark_box)
        if _compute_center_distance(farther, landmark_box) > min_distance and do_gaps_agree:
            yield RelationPair(noun, link, (landmark,), (ranking[0],), tuple(ranking[1:]))


def find_between_pairs(
    instances: InstancesByNoun, noun: str, first_noun: str, second_noun: str
) -> Iterator[RelationPair]:
    """Yield at most one pair: the instances of `noun` that are horizontally between two single landmarks."""
    if not len(instances[first_noun]) == len(instances[second_noun]) == 1:
        return
    left, right = sorted(instances[first_noun] + instances[second_noun], key=lambda box: box[0] + box[2])
    conditions = {
        box: (_is_in_direction(box, left, "right"), _is_in_direction(box, right, "left"))
        for box in instances[noun]
    }
    positives = tuple(box for box, truth_values in conditions.items() if all(truth_values))
    negatives = tuple(box for box, truth_values in conditions.items() if False in truth_values)
    if positives and negatives and len(positives + negatives) == len(conditions):
        landmarks = tuple(Landmark(name, tuple(instances[name])) for name in (first_noun, second_noun))
        yield RelationPair(noun, "between", landmarks, positives, negatives)


def compute_area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def compute_intersection(first: Box, second: Box) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    return max(width, 0) * max(height, 0)


def compute_coverage(box: Box, cover: Box) -> float:
    """Return the fraction of `box` that lies inside `cover`."""
    return compute_intersection(box, cover) / compute_area(box)


def _compute_center_distance(first: Box, second: Box) -> float:
    x_offset = first[0] + first[2] - second[0] - second[2]
    y_offset = first[1] + first[3] - second[1] - second[3]
    return math.hypot(x_offset, y_offset) / 2


def _compute_gap(first: Box, second: Box) -> float:
    """Return the shortest distance between two boxes, which is 0 if they overlap."""
    gaps = (max(0, first[axis] - second[axis + 2], second[axis] - first[axis + 2]) for axis in (0, 1))
    return math.hypot(*gaps)


def _can_possess(noun: str, landmark_noun: str) -> bool:
    if noun == "person":
        return landmark_noun in WORN_CLASSES | HELD_CLASSES | _RIDDEN_CLASSES
    return noun in _SURFACE_CLASSES and landmark_noun not in _SURFACE_CLASSES


def _find_owner(box: Box, subjects: list[Box]) -> Box | tuple[()] | None:
    """Return the one subject that has the object `box`, `()` if none does, or `None` if it is ambiguous."""
    config, coverages = SYNTHETIC_CONFIG, []
    for subject in subjects:
        is_comparable = compute_area(subject) > compute_area(box) / config.max_owned_area_ratio
        reverse_coverage = compute_coverage(subject, box) if is_comparable else 0.0
        coverages.append(max(compute_coverage(box, subject), reverse_coverage))
    best, second_best = (*sorted(coverages, reverse=True), 0.0)[:2]
    if best < config.max_disjoint_coverage:
        is_unowned = all(
            _compute_gap(box, subject) > config.min_unowned_gap * math.sqrt(compute_area(subject))
            for subject in subjects
        )
        return () if is_unowned else None
    return subjects[coverages.index(best)] if second_best < config.max_second_owner_ratio * best else None


def _resolve_truth_value(is_true: bool, is_false: bool) -> bool | None:
    return is_true if is_true or is_false else None


def _is_in_direction(box: Box, landmark: Box, direction: RelationType) -> bool | None:
    axis, sign = _DIRECTIONS[direction]
    offset = sign * (box[axis] + box[axis + 2] - landmark[axis] - landmark[axis + 2])
    extent = box[axis + 2] - box[axis] + landmark[axis + 2] - landmark[axis]
    return _resolve_truth_value(offset > SYNTHETIC_CONFIG.direction_margins[axis] * extent, offset < 0)


def _is_near(box: Box, landmark: Box) -> bool | None:
    gap = _compute_gap(box, landmark) / math.sqrt(max(compute_area(box), compute_area(landmark)))
    return _resolve_truth_value(gap < SYNTHETIC_CONFIG.max_near_gap, gap > SYNTHETIC_CONFIG.min_far_gap)


def _is_in_front(box: Box, landmark: Box) -> bool | None:
    """An object on the ground that is nearer to the camera has a lower bottom edge in the image."""
    config = SYNTHETIC_CONFIG
    offset = (box[3] - landmark[3]) / min(box[3] - box[1], landmark[3] - landmark[1])
    has_overlap = min(box[2], landmark[2]) > max(box[0], landmark[0]) and box[1] < landmark[3]
    return _resolve_truth_value(
        offset > config.min_depth_offset and has_overlap,
        offset < -config.min_depth_offset and compute_coverage(box, landmark) < config.max_occluded_coverage,
    )


def _is_inside(box: Box, landmark: Box) -> bool | None:
    config, coverage = SYNTHETIC_CONFIG, compute_coverage(box, landmark)
    is_smaller = compute_area(box) < config.max_inside_area_ratio * compute_area(landmark)
    return _resolve_truth_value(
        coverage > config.min_inside_coverage and is_smaller, coverage < config.max_disjoint_coverage
    )
