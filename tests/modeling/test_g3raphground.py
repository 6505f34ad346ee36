"""Each equation's module against a reference that loops over the nodes."""

import pytest
import torch
from torch.testing import assert_close

from grounding.modeling.g3raphground import FusionGraph, PhraseGraph, VisualGraph
from helpers.models import create_small_model, make_two_image_inputs, perturb_weights

WIDTH = 8


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def run_reference_gru(cell, message, state):
    """Eq. 3, from the definition of a GRU."""
    input_reset, input_update, input_new = (cell.weight_ih @ message + cell.bias_ih).chunk(3)
    state_reset, state_update, state_new = (cell.weight_hh @ state + cell.bias_hh).chunk(3)
    reset, update = (input_reset + state_reset).sigmoid(), (input_update + state_update).sigmoid()
    return update * state + (1 - update) * (input_new + reset * state_new).tanh()


def run_reference_graph(steps, states, get_weight):
    """Eq. 1 or 4, then Eq. 3. `get_weight(u, v)` is the weight of the edge from u to v."""
    nodes = range(len(states))
    for step in steps:
        messages = [
            sum(get_weight(u, v) * (step.kernel.weight @ states[u]) for u in nodes if u != v) for v in nodes
        ]
        states = torch.stack([run_reference_gru(step.combine, messages[v], states[v]) for v in nodes])
    return states


def test_phrase_graph_matches_eq_1_to_3():
    graph, phrases, context = PhraseGraph(WIDTH, 2), torch.randn(3, WIDTH), torch.randn(2 * WIDTH)
    pairs = (1 - torch.eye(3)).nonzero()

    def get_weight(u, v):
        return graph.f_adj(torch.cat([phrases[u] + phrases[v], context])).sigmoid()[0]

    adjacency = graph.compute_adjacency(phrases, context.expand(3, -1), pairs)
    assert_close(adjacency, torch.stack([get_weight(u, v) for u, v in pairs]))
    assert_close(graph(phrases, pairs, adjacency), run_reference_graph(graph.steps, phrases, get_weight))


def test_phrase_graph_rescales_eq_1_beyond_six_neighbors():
    graph, phrases, weights = PhraseGraph(WIDTH, 1), torch.randn(10, WIDTH), torch.rand(10, 10)
    pairs = (1 - torch.eye(10)).nonzero()
    expected = run_reference_graph(graph.steps, phrases, lambda u, v: weights[v, u] * 6 / 9)
    assert_close(graph(phrases, pairs, weights[pairs.unbind(1)]), expected)


def test_visual_graph_matches_eq_4_and_5_within_each_caption():
    graph, regions, context = VisualGraph(WIDTH, 2), torch.randn(7, WIDTH), torch.randn(7, 2 * WIDTH)
    alpha = torch.cat([graph.f_attn(torch.cat([regions[u], context[u]])).sigmoid() for u in range(7)])
    assert_close(graph.compute_attention(regions, context), alpha)
    first = run_reference_graph(graph.steps, regions[:4], lambda u, _: alpha[u] / 4)
    second = run_reference_graph(graph.steps, regions[4:], lambda u, _: alpha[4 + u] / 3)
    assert_close(graph(regions, alpha, torch.tensor([0, 0, 0, 0, 1, 1, 1]), 2), torch.cat([first, second]))


@pytest.mark.parametrize("phrase", [0, 1])
def test_fusion_graph_matches_eq_6_for_each_phrase(phrase):
    graph, phrases, regions = FusionGraph(WIDTH, 2), torch.randn(2, WIDTH), torch.randn(2, 4, WIDTH)
    alpha, candidate_features = torch.rand(2, 4), torch.randn(2, 4, WIDTH)
    states = graph(graph.initialize_states(phrases, regions, candidate_features), alpha, lambda *_: 0)
    scale, shift = graph.phrase_proj(phrases[phrase]).chunk(2)
    initial_states = [
        graph.output_proj(graph.region_proj(region) * (1 + scale) + shift + features)
        for region, features in zip(regions[phrase], candidate_features[phrase], strict=True)
    ]
    expected = run_reference_graph(graph.steps, initial_states, lambda u, _: alpha[phrase, u] / 4)
    assert_close(states[phrase], expected)


def test_forward_composes_eq_1_to_6_as_in_the_paper():
    network, inputs = perturb_weights(create_small_model("g3raphground").graph), make_two_image_inputs()
    off = frozenset(["candidate_messages", "geometry"])
    output = network(inputs, off)
    encoded, patches, captions, images = network.encode(inputs, off)
    encoded, context = encoded[3:], torch.cat([captions[2], images[1]])

    def get_adjacency(u, v):
        return network.phrase_graph.f_adj(torch.cat([encoded[u] + encoded[v], context])).sigmoid()

    phrases = run_reference_graph(network.phrase_graph.steps, encoded, get_adjacency)
    assert_close(output.phrases[3:], phrases)

    visual_graph, indices = network.visual_graph, output.candidates.region_indices[3:].unique().tolist()
    alpha = [visual_graph.f_attn(torch.cat([patches[1, index], context])).sigmoid() for index in indices]
    regions = patches[1, indices] + visual_graph.position_proj(4 * inputs.images.boxes[1, indices] - 2)
    regions = run_reference_graph(visual_graph.steps, regions, lambda u, _: alpha[u] / len(indices))

    nodes = [indices.index(index) for index in output.candidates.region_indices[4].tolist()]
    (states,) = network.fusion_graph.initialize_states(
        phrases[1:2], regions[None, nodes], output.candidates.features[4:5]
    )
    expected = run_reference_graph(
        network.fusion_graph.steps, states, lambda u, _: alpha[nodes[u]] / len(nodes)
    )
    assert_close(output.states[4], expected)
