import math
from dataclasses import replace

import pytest
import torch

from grounding.language.graph import RELATION_TYPES
from grounding.postprocessing.decoding import decode_boxes
from grounding.utils.boxes import box_iou
from helpers.models import create_small_model, for_each_model, make_caption_inputs, replace_relation_edges

CANDIDATE_COUNT = 12


def test_threshold_decoder_returns_several_boxes_only_for_plural():
    model = create_small_model("g3raphground", use_region_head=True, decoder="threshold")
    inputs = make_caption_inputs("[dogs] and [a cat]")
    output = model(inputs)
    logits = torch.full_like(output.logits, -3).scatter(1, output.sets.members[:, :3], 3)
    output = replace(output, instance_logits=logits, plural_logits=torch.tensor([2.0, -2.0]))
    assert decode_boxes(inputs, output, model.config).counts.tolist() == [3, 1]


@for_each_model
@pytest.mark.parametrize(("object_presence_logit", "expected"), [(-3.0, 3), (0.5, -1)])
def test_negated_relation_holds_if_object_is_absent(model_name, object_presence_logit, expected):
    model = create_small_model(model_name, use_region_head=True).eval()
    inputs = replace_relation_edges(
        make_caption_inputs("[a man] [a hat]"),
        is_negated=torch.tensor([True]),
        relation_types=torch.tensor([RELATION_TYPES.index("has")]),
    )
    output = model(inputs)
    output = replace(
        output,
        graph_output=replace(output.graph_output, relation_logits=-torch.ones(1, CANDIDATE_COUNT)),
        presence_logits=torch.tensor([5, object_presence_logit]),
    )
    assert decode_boxes(inputs, output, model.config).relation_logits.item() == pytest.approx(
        expected, abs=1e-3
    )


@for_each_model
def test_distinct_phrases_never_share_box(model_name):
    model = create_small_model(model_name, use_region_head=True).eval()
    inputs = make_caption_inputs("[man] and [man] and [man]")
    output = model(inputs)
    single_box_log_probs = output.hypothesis_log_probs.clone()
    single_box_log_probs[:, CANDIDATE_COUNT:] = -99
    output = replace(output, hypothesis_log_probs=single_box_log_probs)

    def compute_pair_ious(distinct_pairs):
        constraints = replace(inputs.constraints, distinct_pairs=distinct_pairs)
        boxes = decode_boxes(replace(inputs, constraints=constraints), output, model.config).boxes[:, 0]
        return box_iou(boxes, boxes.roll(1, 0))

    assert (compute_pair_ious(inputs.constraints.distinct_pairs) > 0.99).all()
    assert (compute_pair_ious(torch.tensor([[0, 1], [0, 2], [1, 2]])) < 0.7).all()


@for_each_model
@pytest.mark.parametrize(("stated_count", "expected"), [(0, 4), (4, 2)])
def test_stated_count_is_clamped_to_detection_count(model_name, stated_count, expected):
    model, inputs = create_small_model(model_name, use_region_head=True).eval(), make_caption_inputs("[dogs]")
    output = model(inputs)
    log_probs = torch.full_like(output.hypothesis_log_probs, -99)
    log_probs[0, CANDIDATE_COUNT + 2] = 0  # The set of four instances.
    instance_scores = torch.zeros_like(output.region_output.instance_scores)
    instance_scores[0, :4] = torch.tensor([0.6, 0.3, 0.02, 0.01])
    region_output = replace(output.region_output, instance_scores=instance_scores)
    output = replace(output, hypothesis_log_probs=log_probs, region_output=region_output)
    phrase_flags = torch.tensor([[0, 0, 0, math.log1p(stated_count), 1]])
    inputs = replace(inputs, text=replace(inputs.text, phrase_flags=phrase_flags))
    assert decode_boxes(inputs, output, model.config).counts.item() == expected
