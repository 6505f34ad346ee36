"""A GPU against the CPU, through each interface. No test here depends on the backbone's weights."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from gradio_client import Client, handle_file
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import cosine_similarity

from grounding import Grounder, Request
from grounding.backbones.owlvit.backbone import OwlViT
from grounding.backbones.sam import load_sam
from grounding.checkpoint import CONFIG_FILE, WEIGHTS_FILE, resolve_checkpoint
from grounding.preprocessing.image import load_image
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.training.run import TrainingJob, train
from grounding.training.state import read_progress
from grounding.ui.server import start
from grounding.ui.zerogpu import _encode_images
from grounding.utils.device import resolve_device
from helpers.teaching import CAT, COFFEE, CUP, ROCKET, SPOON, WHOLE_CAT, write_rows
from helpers.training import SMALL, read_last_weights, run_until_interrupted, write_dataset

CPU, GPU = torch.device("cpu"), resolve_device()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(GPU == CPU, reason="needs a GPU")]

CAPTIONS = [
    "a red cup on a saucer, to the left of two shiny spoons",
    "the cup without a lid",
    "the handle of the cup",
    "a man and a woman drinking",
    "cup, white saucer, spoon",
    "Wo ist die Tasse auf dem Tisch?",
]


@pytest.fixture(scope="module", params=list(SHIPPED_MODELS))
def grounders(request, tmp_path_factory):
    """One model on the CPU and on the GPU, with the backbone at float32, so that only rounding differs."""
    directory = shutil.copytree(
        resolve_checkpoint(request.param), tmp_path_factory.mktemp("float32") / "model"
    )
    config = json.loads((directory / CONFIG_FILE).read_bytes())
    config["backbone"]["name"] = "owlvit-float32"
    (directory / CONFIG_FILE).write_text(json.dumps(config))
    return [Grounder.load(directory, device) for device in (CPU, GPU)]


def assert_results_close(first, second):
    for first_phrase, second_phrase in zip(first.phrases, second.phrases, strict=True):
        assert first_phrase.score == pytest.approx(second_phrase.score, rel=0.01, abs=1e-6)
        np.testing.assert_allclose(first_phrase.boxes[:1], second_phrase.boxes[:1], atol=0.5)
    assert [claim.verdict for claim in first.claims] == [claim.verdict for claim in second.claims]
    np.testing.assert_allclose(
        first.explanation.backbone_scores, second.explanation.backbone_scores, atol=1e-3
    )


def test_float16_backbone_matches_float32():
    float32, float16 = OwlViT(CPU, precision="float32"), OwlViT(GPU, precision="float16")
    images = [load_image(COFFEE), load_image(Image.open(ROCKET).resize((2400, 400)))]
    similarities = cosine_similarity(float32.embed_phrases(CAPTIONS), float16.embed_phrases(CAPTIONS).cpu())
    assert similarities.min() > 0.999
    for expected, actual in zip(float32.encode_images(images), float16.encode_images(images), strict=True):
        assert len(expected.boxes) == len(actual.boxes)
        similarities = cosine_similarity(expected.patch_features.float(), actual.patch_features.float().cpu())
        assert similarities.mean() > 0.999
        assert (expected.boxes - actual.boxes.cpu()).abs().mean() < 0.002
    attention_error = float32.compute_attention(images[0])[0] - float16.compute_attention(images[0])[0]
    assert attention_error.abs().sum(1).mean() < 0.02


def test_zerogpu_task_returns_cpu_tensors_and_matching_attention():
    (embedding,) = _encode_images(OwlViT(GPU), [load_image(COFFEE)], True)
    assert {value.device for value in vars(embedding).values() if isinstance(value, torch.Tensor)} == {CPU}
    assert sum(map(len, embedding.attention)) == len(embedding.boxes)


@pytest.mark.parametrize("closer", [False, True])
def test_ground_matches_cpu(grounders, closer):
    requests = [Request(image, caption) for image in (COFFEE, CAT) for caption in CAPTIONS]
    cpu_results, gpu_results = (grounder.ground_many(requests, 0, closer) for grounder in grounders)
    for request, expected, batched in zip(requests, cpu_results, gpu_results, strict=True):
        assert_results_close(expected, batched)
        assert_results_close(expected, grounders[1].ground(request.image, request.caption, None, 0, closer))


def test_detect_matches_cpu(grounders):
    names = ["cup", "red saucer", "teddy_bear"]
    assert_results_close(*(grounder.detect(COFFEE, names, 0) for grounder in grounders))


def test_what_if_matches_cpu(grounders):
    cpu_grounder, gpu_grounder = grounders
    cpu_result, gpu_result = (grounder.ground(COFFEE, CAPTIONS[0], threshold=0) for grounder in grounders)
    for change in ({"cut": [(0, 1)]}, *({"off": [switch]} for switch in cpu_grounder.switches)):
        assert_results_close(
            cpu_grounder.what_if(cpu_result, **change), gpu_grounder.what_if(gpu_result, **change)
        )


def test_taught_word_transfers_between_devices(grounders, tmp_path):
    cpu_taught, gpu_taught = (grounder.teach("blick", [(COFFEE, [CUP]), (CAT, [])]) for grounder in grounders)
    gpu_taught.save(tmp_path / "taught")
    moved_to_gpu, moved_to_cpu = (
        grounders[1].with_words(cpu_taught.words),
        Grounder.load(tmp_path / "taught", CPU),
    )
    for pair in ((cpu_taught, moved_to_gpu), (gpu_taught, moved_to_cpu)):
        assert_results_close(
            *(grounder.ground(COFFEE, "a blick by a spoon", threshold=0) for grounder in pair)
        )
        assert_results_close(*(grounder.detect(COFFEE, ["blick"], 0) for grounder in pair))


def test_gpu_result_matches_cpu_after_pickle(grounders):
    expected, result = (grounder.ground(COFFEE, CAPTIONS[0], threshold=0) for grounder in grounders)
    result = pickle.loads(pickle.dumps(result))
    assert np.abs(result.heatmap() - expected.heatmap()).mean() < 0.01
    plot_network = (
        result.plot_attention if result.explanation.propagation is None else result.plot_propagation
    )
    for plot in (result.plot, result.plot_graph, result.plot_scores, result.plot_steps, plot_network):
        assert "<svg" in plot()._repr_html_()


def test_gpu_grounder_keeps_its_device_after_pickle(grounders):
    cpu_grounder, gpu_grounder = grounders
    restored = pickle.loads(pickle.dumps(gpu_grounder))
    assert restored.device == GPU
    assert_results_close(
        *(grounder.ground(COFFEE, CAPTIONS[0], threshold=0) for grounder in (cpu_grounder, restored))
    )


def test_sam_logits_match_cpu():
    image, boxes = load_image(COFFEE), [tuple(CUP), tuple(SPOON)]
    expected, actual = (load_sam(device).predict_logit_maps(image, boxes) for device in (CPU, GPU))
    for box in boxes:
        assert np.abs(np.asarray(expected[box], float) - np.asarray(actual[box], float)).mean() < 0.5


def test_cli_and_app_match_library(run_cli, tmp_path, monkeypatch):
    grounder = Grounder.load()
    expected = grounder.ground(COFFEE, CAPTIONS[0]).to_dict()
    assert grounder.device == GPU
    assert json.loads(run_cli("predict", COFFEE, CAPTIONS[0], "--json").out) == expected
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "uploads"))
    app = start([])
    client = Client(app.local_url, verbose=False, httpx_kwargs={"timeout": 120})
    try:
        assert client.predict(handle_file(COFFEE), CAPTIONS[0], api_name="/ground") == expected
    finally:
        client.close()
        app.close()


def test_batch_labels_directory_with_masks(run_cli, tmp_path):
    output_path = tmp_path / "labels.json"
    outcome = run_cli(
        "batch", COFFEE.parent, "--classes", "cup", "--threshold", 0, "--masks", "--coco", output_path
    )
    assert outcome.status == 0, outcome.err
    coco = json.loads(output_path.read_bytes())
    assert len(coco["images"]) == len({annotation["image_id"] for annotation in coco["annotations"]}) == 5
    assert all("segmentation" in annotation for annotation in coco["annotations"])


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("g3raphground", SMALL),
        ("lspn", [*SMALL, "optimizer=muon"]),
        ("g3raphground-paper", [*SMALL, "backbone.cnn=resnet18.a1_in1k", "pretrain_epochs=1"]),
        ("lspn-paper", [*SMALL, "model.cnn=resnet18.a1_in1k"]),
    ],
)
def test_training_resumes_and_checkpoint_runs_on_cpu(run_cli, tmp_path, monkeypatch, recipe, settings):
    data = write_dataset(tmp_path)
    settings = [*settings, "learning_rate=2e-3"]
    job = TrainingJob([data], tmp_path / "run", val=[data], recipe=recipe, epochs=6, settings=settings)
    run_until_interrupted(job, monkeypatch, 4)
    assert read_progress(job.out).step == 4
    losses = [epoch.loss for epoch in train(job).history]
    assert losses[-1] < losses[-5]
    assert Grounder.load(job.out, CPU).ground(COFFEE, "a cup", threshold=0).phrases[0].found
    assert run_cli("evaluate", "--model", job.out, "--data", data, "--probes").status == 0


def test_fine_tuning_teaches_word_and_updates_weights(tmp_path):
    data = write_rows(tmp_path / "set.jsonl", [(COFFEE, "a blick", [CUP]), (CAT, "a cat", [WHOLE_CAT])])
    job = TrainingJob([data], tmp_path / "run", val=[data], init="lspn", epochs=3)
    train(job)
    assert [word.name for word in Grounder.load(job.out, CPU).words] == ["blick"]
    initial_weights = load_file(resolve_checkpoint("lspn") / WEIGHTS_FILE)
    weights = read_last_weights(job.out)
    assert any(not weights[name].half().equal(initial_weights[name].half()) for name in weights)
