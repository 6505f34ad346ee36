"""The code that bounds the cost of extreme requests: its results, call counts and tensor sizes."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from grounding.language import attributes
from grounding.language.graph import COLOURS
from grounding.language.parser import Parser
from grounding.modeling.attribute_heads import compute_color_margin
from grounding.modeling.inputs import ColorConstraints, TokenSequences
from grounding.modeling.layers import SequenceEncoder, gather_states
from grounding.postprocessing.config import DEFAULT_POSTPROCESS_CONFIG
from grounding.postprocessing.detection import _rescore_competing_classes
from grounding.visualization.box_annotations import find_label_box


class TensorSizeRecorder(TorchFunctionMode):
    """Records the highest element count of any tensor that a torch function returns."""

    max_size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor):
            self.max_size = max(self.max_size, output.numel())
        return output


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_sequences(lengths):
    return TokenSequences(torch.randint(10, (len(lengths), max(lengths))), torch.tensor(lengths))


def test_batched_states_and_means_match_single_sequences():
    encoder, token_embeddings, sequences = (
        SequenceEncoder(16),
        torch.randn(10, 16),
        make_sequences([2, 7, 1, 4]),
    )
    end_positions = torch.stack([torch.zeros_like(sequences.lengths), sequences.lengths - 1], 1)
    states = gather_states(encoder(token_embeddings, sequences)[1], torch.arange(4), end_positions)
    for index, length in enumerate(sequences.lengths):
        tokens = token_embeddings[sequences.token_indices[index, :length]]
        assert_close(states[index], encoder.rnn(tokens)[0][[0, -1]])
        assert_close(sequences.mean_pool(token_embeddings)[index], tokens.mean(0))


def test_padding_is_never_embedded():
    encoder, token_embeddings = SequenceEncoder(16), torch.randn(10, 16)
    sequences = make_sequences([200] + [1] * 127)
    with TensorSizeRecorder() as recorder:
        encoder(token_embeddings, sequences)
        sequences.mean_pool(token_embeddings)
    assert 0 < recorder.max_size <= sequences.token_indices.numel()


def make_color_constraints(count):
    """Draw `count` constraints from 4 phrases, 3 colors and both polarities."""
    return ColorConstraints(
        phrase_indices=5 * torch.randint(4, (count,)),
        accepted_colors=torch.eye(len(COLOURS), dtype=torch.bool)[torch.randint(3, (count,))],
        is_negated=torch.rand(count) < 0.3,
    )


@pytest.mark.parametrize("count", [0, 1, 500])
def test_deduplicate_color_constraints_is_invertible(count):
    constraints = make_color_constraints(count)
    unique, inverse = constraints.deduplicate()
    assert len(unique.phrase_indices) <= 4 * 3 * 2
    assert all(getattr(unique, name)[inverse].equal(values) for name, values in vars(constraints).items())


def test_color_margin_is_linear_in_constraint_count_and_independent_of_other_phrases():
    constraints, logits = make_color_constraints(500), torch.randn(500, 2, len(COLOURS))
    with TensorSizeRecorder() as recorder:
        margins = compute_color_margin(logits, constraints)
    assert recorder.max_size == logits.numel()
    mask = constraints.phrase_indices == 5
    phrase_constraints = ColorConstraints(
        **{name: values[mask] for name, values in vars(constraints).items()}
    )
    assert margins[mask].equal(compute_color_margin(logits[mask], phrase_constraints))


def test_suppressed_class_stops_competing():
    boxes, scores = torch.tensor([0.0, 0, 1, 1]).repeat(4, 1, 1), np.float32([[0.5], [0.4], [0.3], [0.2]])
    are_exclusive = Mock(side_effect=lambda *pair: pair in {("a", "b"), ("b", "c"), ("c", "d")})
    _rescore_competing_classes(
        "abcd", boxes, scores, [np.array([0])] * 4, are_exclusive, DEFAULT_POSTPROCESS_CONFIG
    )
    assert scores[:, 0] == pytest.approx([0.5, 0.4 * 0.5**2, 0.3, 0.2 * 0.7**2])
    assert are_exclusive.call_count == 4


def test_spans_on_one_phrase_parse_its_colors_once(monkeypatch):
    spy = Mock(wraps=attributes.find_noun_colors)
    monkeypatch.setattr(attributes, "find_noun_colors", spy)
    graph = Parser.load().parse("a red dog", [(0, 9)] * 128)
    assert [[color.shades for color in node.colours] for node in graph.nodes] == [[("red",)]] * 128
    assert spy.call_count == 1


def test_find_label_box_returns_first_unoccupied_corner_or_none():
    boxes, label_size, canvas_size = (
        np.array([[20.0, 20, 80, 80]]),
        np.array([10.0, 5]),
        np.array([100.0, 100]),
    )
    label_box = find_label_box(boxes, label_size, canvas_size, np.array([[20, 15, 30, 20]]), boxes)
    assert label_box.tolist() == [20, 20, 30, 25]
    assert find_label_box(boxes, label_size, canvas_size, np.array([[0, 0, 100, 100]]), boxes) is None
