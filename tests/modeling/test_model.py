"""Properties of both models that hold for any weights."""

from functools import partial
from typing import get_args

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from grounding.modeling.config import Switch
from grounding.postprocessing.decoding import decode_boxes
from grounding.training.losses import compute_grounding_losses
from grounding.training.targets import Targets
from grounding.utils.boxes import box_iou, enclose_boxes, pairwise_box_iou
from helpers.models import (
    create_small_model,
    for_each_model,
    make_caption_inputs,
    make_inputs,
    make_random_embedding,
    perturb_weights,
)

CAPTION = "[a man] in [a red hat] beside [two dogs]"
SWITCHES = get_args(Switch)
G3RAPHGROUND_SWITCHES, LSPN_SWITCHES, SHARED_SWITCHES = SWITCHES[:7], SWITCHES[7:14], SWITCHES[14:]

create_model = partial(create_small_model, use_region_head=True)


def flatten_output(output):
    """Return one row for each phrase."""
    return torch.cat(
        [output.hypothesis_log_probs, output.offsets.flatten(1), output.presence_logits[:, None]], 1
    )


@for_each_model
def test_output_is_independent_of_padding_and_other_samples(model_name):
    model, image = perturb_weights(create_model(model_name)), make_random_embedding(0)
    single = model(make_inputs((image, CAPTION)))
    long_caption = "[a very small old brown horse] that is standing far away from [a fence]"
    batched = model(
        make_inputs((make_random_embedding(1, side=7), long_caption), (image, "[sky]", CAPTION, long_caption))
    )
    assert_close(flatten_output(batched)[3:6], flatten_output(single), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_name", "switch"),
    [("g3raphground", switch) for switch in G3RAPHGROUND_SWITCHES + SHARED_SWITCHES]
    + [("lspn", switch) for switch in LSPN_SWITCHES + SHARED_SWITCHES],
)
def test_each_switch_changes_output(model_name, switch):
    full, ablated = (perturb_weights(create_model(model_name, off=off)) for off in ([], [switch]))
    ablated.load_state_dict(full.state_dict(), strict=False)
    inputs = make_inputs((make_random_embedding(0), CAPTION, "[sky]"))
    ablated_output = flatten_output(ablated(inputs))
    assert ablated_output.isfinite().all()
    assert not torch.allclose(ablated_output, flatten_output(full(inputs)), atol=1e-5)


@for_each_model
def test_cut_removes_every_edge_and_changes_logits(model_name):
    model = perturb_weights(create_model(model_name))
    inputs, cut_inputs = (make_caption_inputs("[a man] in [a hat]", cut) for cut in ([], [(1, 0)]))
    graph = cut_inputs.graph
    assert len(graph.edges) == len(graph.pairs) == len(graph.relation_edges.edges) == 0
    assert not torch.allclose(model(cut_inputs).logits, model(inputs).logits)


@pytest.mark.slow
@for_each_model
def test_model_overfits_three_images(model_name):
    model, images = (
        create_model(model_name, candidates=25),
        [make_random_embedding(seed) for seed in range(3)],
    )
    inputs = make_inputs(*((image, CAPTION) for image in images))
    target_boxes = []
    for image in images:
        disjoint_index = pairwise_box_iou(image.boxes[:1], image.boxes)[0].argmin().item()
        target_boxes += [image.boxes[[3]], image.boxes[[9]], image.boxes[[0, disjoint_index]]]
    padded = pad_sequence(target_boxes, batch_first=True)
    enclosing_boxes = torch.stack(list(map(enclose_boxes, target_boxes)))
    targets = Targets(
        torch.arange(9),
        padded,
        padded[..., 2] > 0,
        enclosing_boxes,
        torch.zeros(9).bool(),
        torch.arange(0),
        torch.arange(0),
        None,
        None,
    )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        sum(compute_grounding_losses(inputs, model(inputs), targets).values()).backward()
        optimizer.step()
    prediction = decode_boxes(inputs, model(inputs), model.config)
    assert prediction.counts.tolist() == [1, 1, 2] * 3
    rows = zip(prediction.boxes, prediction.counts, strict=True)
    predicted_boxes = torch.stack([enclose_boxes(boxes[:count]) for boxes, count in rows])
    assert (box_iou(predicted_boxes, enclosing_boxes) > 0.5).all()
