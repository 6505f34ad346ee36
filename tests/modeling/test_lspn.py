"""Each equation's module against a reference that computes one node at a time."""

import math

import pytest
import torch
from torch.testing import assert_close

from grounding.backbones.base import make_grid_boxes
from grounding.modeling.lspn import Propagator, combine_maps, compute_spatial_map
from helpers.models import create_small_model, make_caption_inputs, make_two_image_inputs, perturb_weights

WIDTH = 8


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_spatial_map_matches_eq_1():
    x, y, w, h = 2, 1, 4, 3
    expected = [x / w, y / h, (x + 0.5) / w, (y + 0.5) / h, (x + 1) / w, (y + 1) / h, 1 / w, 1 / h]
    assert compute_spatial_map(make_grid_boxes(w, h))[y * w + x].tolist() == pytest.approx(expected)


def test_features_and_enhance_map_match_eq_2_to_4():
    network = perturb_weights(create_small_model("lspn").graph)
    inputs = make_caption_inputs("[a big dog] near [cats]")
    visual = network.conv0(inputs.images.patch_features[0, 7])
    features = network.compute_spatial_features(inputs.images.patch_features, inputs.images.patch_boxes)
    assert_close(features[0, 7, :-8], visual / visual.norm() * math.sqrt(len(visual)))

    tokens, queries = network.text_projection(inputs.text)
    phrases = network.encode_phrases(inputs, tokens, queries)
    cats = network.mlp0(tokens[4] + queries[1])
    assert_close(phrases[1], cats / cats.norm() * 4)
    dog = network.mlp0(tokens[:3].mean(0) + queries[0])
    assert_close(phrases[0], dog / (dog.square().mean() + 1e-6).sqrt())

    enhance = network.compute_enhance_map(network.conv2(features).expand(2, -1, -1), phrases)
    assert_close(
        enhance[1, 7], network.conv3(network.conv2(features[0, 7]) + network.fc0(phrases[1])).sigmoid()
    )


def test_combine_maps_matches_eq_5():
    enhance, messages = torch.rand(3, 4, WIDTH), torch.rand(3, 4, WIDTH)
    relational, combined = combine_maps(enhance, torch.tensor([0, 1, 0]), messages, torch.ones(3))
    assert_close(relational[0], (messages[0] + messages[2]) / 2)
    assert_close(combined[1], (enhance[1] + messages[1]) / 2)
    assert_close(combined[2], enhance[2])


def test_propagator_matches_eq_6():
    propagator, enhanced, edge_features = Propagator(WIDTH), torch.randn(3, 4, WIDTH), torch.randn(1, WIDTH)
    guide = propagator.guide(torch.cat([sum(enhanced[0]) / 4, edge_features[0]]))
    expected = [
        propagator.conv1((propagator.conv0(region) + guide).relu()).sigmoid() for region in enhanced[2]
    ]
    assert_close(propagator(enhanced, torch.tensor([[2, 0]]), edge_features)[0], torch.stack(expected))


def test_forward_composes_eq_4_to_7_as_in_the_paper():
    network, inputs = perturb_weights(create_small_model("lspn").graph), make_two_image_inputs()
    output = network(inputs, frozenset(["candidate_messages", "geometry", "category_edges"]))
    features = network.compute_spatial_features(inputs.images.patch_features, inputs.images.patch_boxes)[1]
    multimodal, enhance = {}, {}
    for node in (3, 4, 5):
        regions, phrase = features[output.candidates.region_indices[node]], output.phrases[node]
        candidate_features = output.candidates.features[node]
        scale, shift = network.conv1_phrase(phrase).chunk(2)
        fused = network.conv1(network.conv1_patches(regions) * (1 + scale) + shift + candidate_features)
        multimodal[node] = fused / fused.norm(dim=1, keepdim=True) * 4
        enhance[node] = network.conv3(
            network.conv2(regions) + candidate_features + network.fc0(phrase)
        ).sigmoid()
    encoded = network.edge_encoder(network.text_projection(inputs.text)[0], inputs.graph.triples)[0]
    edge_features = dict(zip(map(frozenset, inputs.graph.edges.tolist()), encoded, strict=True))

    def compute_message(propagator, receiver, sender, maps):
        sender_state = (multimodal[sender] * maps[sender]).mean(0)
        guide = propagator.guide(torch.cat([sender_state, edge_features[frozenset([receiver, sender])]]))
        hidden = propagator.conv0(multimodal[receiver] * maps[receiver]) + guide
        return propagator.conv1(hidden.relu()).sigmoid()

    maps, to_subject, to_object = enhance, network.to_subject, network.to_object
    for _ in range(2):
        relational = {
            3: compute_message(to_subject, 3, 4, maps),
            4: (compute_message(to_object, 4, 3, maps) + compute_message(to_subject, 4, 5, maps)) / 2,
            5: compute_message(to_object, 5, 4, maps),
        }
        maps = {node: (maps[node] + relational[node]) / 2 for node in maps}
    for node, combined in maps.items():
        expected = 2 * multimodal[node] * combined + 8 * (combined - enhance[node])
        assert_close(output.states[node], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("steps", "reaches_first_phrase"), [(1, False), (2, True)])
def test_each_step_propagates_one_edge_further(steps, reaches_first_phrase):
    model = perturb_weights(
        create_small_model("lspn", use_region_head=True, steps=steps, off=["category_edges"])
    )
    dogs, cats = (
        model(make_caption_inputs(f"[a man] in [a red hat] beside [two {noun}]")) for noun in ("dogs", "cats")
    )
    assert torch.allclose(dogs.logits[0], cats.logits[0], atol=1e-6) != reaches_first_phrase
