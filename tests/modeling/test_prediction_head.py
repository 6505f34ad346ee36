import torch
from torch.testing import assert_close

from helpers.models import create_small_model, for_each_model, make_caption_inputs, perturb_weights


@for_each_model
def test_prediction_head_matches_eq_7_and_8(model_name):
    model = perturb_weights(create_small_model(model_name))
    output = model(make_caption_inputs("[two dogs] near [a ball]"))
    graph_output = output.graph_output
    residual = model.head.f_pred(graph_output.states[1, 5])[0]
    assert_close(output.logits[1, 5], graph_output.candidates.log_prior[1, 5] + 2 * residual)
    assert_close(output.plural_logits[0], model.head.f_count(graph_output.phrases[0])[0])
    assert_close(output.hypothesis_log_probs.exp().sum(1), torch.ones(2))
