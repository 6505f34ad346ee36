from dataclasses import replace

import torch
from torch.testing import assert_close

from grounding.preprocessing.collate import collate_inputs
from grounding.preprocessing.queries import QueryBuilder
from helpers.models import (
    RandomBackbone,
    create_small_model,
    for_each_model,
    make_caption_inputs,
    make_chain_graph,
    make_random_embedding,
    perturb_weights,
    replace_relation_edges,
)


@for_each_model
def test_negation_flips_relation_logits(model_name):
    model = perturb_weights(create_small_model(model_name, use_region_head=True, steps=1))
    model.graph.relation_messages.token_proj.weight.data.zero_()
    inputs = make_caption_inputs("[a man] [a hat]")
    negated_inputs = replace_relation_edges(inputs, is_negated=torch.tensor([True]))
    logits = model(inputs).graph_output.relation_logits
    assert logits.abs().mean() > 0.01
    assert_close(model(negated_inputs).graph_output.relation_logits, -logits)


@for_each_model
def test_relation_type_reaches_subject_only_along_its_edge(model_name):
    model, backbone = perturb_weights(create_small_model(model_name, use_region_head=True)), RandomBackbone()

    def compute_subject_logits(side, cut):
        graph = make_chain_graph(f"[a cup] {side} of [a box]")
        graph = replace(graph, relations=(replace(graph.relations[0], link=side),))
        items = [(make_random_embedding(0), [graph])]
        inputs = collate_inputs(items, backbone, backbone.embed_phrases, QueryBuilder(model.config), cut)
        return model(inputs).logits[0]

    assert not torch.allclose(
        compute_subject_logits("left", []), compute_subject_logits("right", []), atol=1e-3
    )
    assert_close(compute_subject_logits("left", [(0, 1)]), compute_subject_logits("right", [(0, 1)]))
