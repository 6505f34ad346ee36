"""The thresholds, counts and probabilities of synthetic example generation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SyntheticConfig:
    # The maximum number of examples of each kind for one image.
    inventory_relation_examples: int = 8
    inventory_position_examples: int = 3
    inventory_count_examples: int = 2
    inventory_single_phrase_examples: int = 2
    """Relation examples that are repeated with the whole caption as one phrase."""
    caption_position_examples: int = 6
    caption_excerpt_examples: int = 2
    """Each of long expressions and single phrases."""
    caption_expression_examples: int = 5
    """Position and excerpt examples together, if relation examples are generated too."""
    caption_augmented_examples: int = 5
    caption_relation_examples: int = 1
    caption_false_color_examples: int = 1
    caption_part_examples: int = 2

    # Selecting instances.
    min_area_fraction: float = 0.003
    """Of the image, for every instance of a prominent class."""
    background_area_ratio: float = 25
    """An instance this many times smaller than the largest of its class is background."""
    max_position_instances: int = 6
    max_relation_instances: int = 8
    max_caption_instances: int = 4
    """Lower for nouns from captions, whose labels are not exhaustive."""
    max_people_for_false_possession: int = 3
    max_noun_pairs: int = 10
    between_attempts: int = 4
    max_expression_chars: int = 45
    """An expression's object ends fewer characters than this after its subject."""

    # Position words. A margin is the distance between two centers, divided by the boxes' mean extent.
    horizontal_position_margin: float = 0.35
    vertical_position_margin: float = 0.8
    min_size_ratio: float = 1.7
    """Of areas, for "bigger" and "smaller"."""

    # Relations. A value between a relation's two thresholds is ambiguous.
    direction_margins: tuple[float, float] = (0.3, 0.6)
    """For left or right of, and for above or below."""
    max_near_gap: float = 0.25
    min_far_gap: float = 0.9
    """Both are relative to the square root of the larger box's area."""
    min_distance_ratio: float = 1.3
    """Between the two best candidates for "closest" and "farthest"."""
    min_depth_offset: float = 0.15
    """Between the bottom edges for "in front of", relative to the shorter box's height."""
    max_occluded_coverage: float = 0.9
    """A box that is covered this much by the landmark may be in front of it, wherever its bottom edge is."""
    min_inside_coverage: float = 0.8
    max_inside_area_ratio: float = 0.7
    max_disjoint_coverage: float = 0.05
    """Below this coverage, a box is neither inside another nor owned by it."""
    min_unowned_gap: float = 0.15
    """Between an unowned object and each subject, relative to the square root of the subject's area."""
    max_owned_area_ratio: float = 12
    """An object this many times larger than a subject is not owned merely because it covers the subject."""
    max_second_owner_ratio: float = 0.5
    """Of the second highest coverage to the highest, for an unambiguous owner."""
    max_distractor_coverage: float = 0.5
    """A distractor that covers this much of a similar object may have that object too."""

    # Sampling relations.
    contrastive_weight: float = 8
    """For a relation with both positives and negatives."""
    possession_weight: float = 5
    single_instance_penalty: float = 3
    """Multiplies the random sort key of a noun pair whose subject has no distractor."""
    absent_object_probability: float = 0.4

    # Sampling templates. A cutoff is cumulative: it partitions one uniform draw in [0, 1).
    possession_negation_probability: float = 0.5
    spatial_negation_probability: float = 0.15
    verb_probability: float = 0.5
    indefinite_subject_cutoff: float = 0.22
    bare_subject_cutoff: float = 0.33
    plural_subject_cutoff: float = 0.4
    informal_noun_probability: float = 0.15
    single_phrase_probability: float = 0.5
    article_drop_probability: float = 0.6
    indefinite_single_cutoff: float = 0.85
    """For "a dog" where there is one dog."""
    indefinite_multiple_cutoff: float = 0.35
    universal_cutoff: float = 0.55
    """For "all dogs"."""
    true_count_cutoff: float = 0.85
    """A higher draw states too high a count."""

    # Absent phrases.
    absent_oversampling: int = 12
    """Draws for each requested phrase, since the filters reject most."""
    hard_negative_oversampling: int = 3
    absent_pool_synthetic_examples: int = 5
    """How many synthetic examples of each image contribute their phrases."""


SYNTHETIC_CONFIG = SyntheticConfig()
