import math
from dataclasses import replace

import torch
from torch.testing import assert_close

from helpers.models import create_small_model, for_each_model, make_caption_inputs


@for_each_model
def test_failed_relation_penalizes_all_duplicates_of_subject_box(model_name):
    model = create_small_model(model_name, use_region_head=True).eval()
    inputs = make_caption_inputs("[a man] [a hat]")
    output = model(inputs)
    boxes = torch.tensor([[0, 0, 0.4, 0.4]] * 2 + [[0.5, 0.5, 1, 1]] * 10).expand(2, -1, -1)
    candidates = replace(output.graph_output.candidates, boxes=boxes, log_prior=torch.zeros(2, 12))
    relation_logits = torch.full((1, 12), 30.0).index_fill(1, torch.tensor([1]), 0)
    graph_output = replace(output.graph_output, candidates=candidates, relation_logits=relation_logits)
    expected = torch.zeros(2, 12)
    expected[0, :2] = -math.log(2) / 2
    logits = model.head(
        inputs, graph_output, output.presence_logits, frozenset(), output.region_output
    ).logits
    assert_close(logits, expected)
