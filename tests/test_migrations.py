"""The checkpoints, training states and recipes of earlier releases still load and give the same results."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from grounding import Grounder, GroundingError, checkpoint, migrations
from grounding.checkpoint import (
    CONFIG_FILE,
    FORMAT_VERSION,
    WEIGHTS_FILE,
    CheckpointConfig,
    load_model,
    read_config,
    read_weights,
    save_checkpoint,
)
from grounding.modeling.config import ModelConfig
from grounding.modeling.model import GroundingModel
from grounding.postprocessing.calibration import compute_score_factors
from grounding.postprocessing.decoding import decode_boxes
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.storage.resources import ASSETS
from grounding.training.config import merge_recipes, parse_setting, read_recipe
from grounding.training.run import TrainingJob, train
from grounding.training.state import STATE_FILE, read_progress
from helpers.models import WIDTH, make_inputs, make_random_embedding
from helpers.training import (
    find_files_containing,
    make_small_job,
    read_last_weights,
    run_until_interrupted,
    write_dataset,
)

FORMAT_1, FORMAT_2 = (Path(__file__).parent / "fixtures" / name for name in ("format1", "format2"))
COFFEE = ASSETS / "coffee.jpg"
FORMAT_2_SETTINGS = ["batch_images=2", "save_seconds=0", "mirror=false"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture
def finetune_job(data, tmp_path):
    """The job of `format2/finetune_run`, with a copy of its state and of its initial checkpoint."""
    init_directory = shutil.copytree(FORMAT_2 / "lspn", tmp_path / "checkpoints" / "lspn")
    output_directory = shutil.copytree(FORMAT_2 / "finetune_run", tmp_path / "run")
    settings = [*FORMAT_2_SETTINGS, "leash=3"]
    return TrainingJob(
        [data], output_directory, init=str(init_directory), epochs=2, settings=settings, device="cpu"
    )


@pytest.fixture
def shipped_job(finetune_job, monkeypatch):
    """`finetune_job`, in a package that has shipped its initial checkpoint as "lspn" since format 2."""
    directory = Path(finetune_job.init)
    digest = hashlib.sha256((directory / WEIGHTS_FILE).read_bytes()).hexdigest()
    monkeypatch.setattr(checkpoint, "CHECKPOINTS", directory.parent)
    monkeypatch.setattr(migrations, "_FORMAT_2_SHIPPED_DIGESTS", {digest})
    return replace(finetune_job, init="lspn")


def replace_shipped_model():
    """Write a model with other weights, sizes and calibration over the one of `shipped_job`."""
    directory = checkpoint.CHECKPOINTS / "lspn"
    config = ModelConfig(name="lspn", use_region_head=True, width=10, negative_count=2)
    save_checkpoint(directory, CheckpointConfig(model=config), GroundingModel(config, 768, 512).state_dict())


def assert_resumes(job, capsys):
    """Finish a format-2 run, and compare its losses with those that version 0.2.0 reached."""
    losses = [epoch.loss for epoch in train(job).history]
    assert "after step 1" in capsys.readouterr().err
    # The backbone's int8 features vary slightly between CPUs.
    assert losses == pytest.approx(json.loads((job.out / "losses.json").read_text()), rel=0.02)


def run_fixture_requests(grounder):
    results = {
        "caption": grounder.ground(COFFEE, "the red zorp next to a shiny spoon", threshold=0),
        "names": grounder.detect(COFFEE, ["zorp", "cup"], threshold=0),
    }
    return {
        key: [{"text": phrase.text, "box": phrase.box, "score": phrase.score} for phrase in result.phrases]
        for key, result in results.items()
    }


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_format_1_checkpoint_gives_recorded_outputs(name):
    config, expected = (
        read_config(FORMAT_1 / name),
        json.loads((FORMAT_1 / name / "answers.json").read_text()),
    )
    backbone = SimpleNamespace(patch_dim=WIDTH, text_dim=WIDTH, device="cpu", identity="")
    model = load_model(FORMAT_1 / name, config, backbone)
    inputs = make_inputs((make_random_embedding(0), "[a man] in [a hat] beside [two dogs]"))
    prediction = decode_boxes(inputs, model(inputs), model.config)
    scores = torch.stack(compute_score_factors(prediction.score_features, config.calibration)).prod(0)
    assert scores.tolist() == pytest.approx(expected["scores"], abs=1e-4)
    for boxes, count, expected_boxes in zip(
        prediction.boxes, prediction.counts, expected["boxes"], strict=True
    ):
        torch.testing.assert_close(boxes[:count], torch.tensor(expected_boxes), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_format_1_run_resumes_and_its_model_serves_every_call(data, tmp_path, capsys):
    shutil.copy(FORMAT_1 / STATE_FILE, tmp_path)
    assert read_progress(tmp_path).step == 1
    assert len(train(make_small_job(data, tmp_path, settings=["model.width=8"])).history) == 2
    assert "after step 1" in capsys.readouterr().err
    grounder = Grounder.load(tmp_path, "cpu")
    assert not grounder.config.model.use_region_head
    result = grounder.ground(COFFEE, "a green cup on a saucer")
    assert result.heatmap(0).max() == 1 and "region head" not in result.plot_steps().to_svg()
    assert [claim.verdict for claim in result.claims if claim.kind != "thing"] == ["unchecked"] * 2
    assert [phrase.found for phrase in grounder.detect(COFFEE, ["cup", "bus"]).phrases] == [True, False]


@pytest.mark.parametrize(
    ("name", "switch"), [("g3raphground", "candidate_messages"), ("lspn", "category_edges")]
)
def test_format_2_checkpoint_keeps_every_value(name, switch):
    config, stored = read_config(FORMAT_2 / name), json.loads((FORMAT_2 / name / CONFIG_FILE).read_text())
    model = config.model
    assert (model.use_region_head, model.class_names, model.negative_count) == (True, ("cup", "spoon"), 4)
    assert model.off == {switch}
    assert list(config.calibration.model_dump(mode="json").values()) == list(stored["calibration"].values())
    assert [list(word.model_dump().values()) for word in model.words] == [
        list(word.values()) for word in stored["model"]["words"]
    ]
    weights = read_weights(FORMAT_2 / name)
    assert len(weights) == len(load_file(FORMAT_2 / name / WEIGHTS_FILE))
    assert weights.keys() == GroundingModel(model, 768, 512).state_dict().keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_format_2_checkpoint_gives_recorded_outputs_before_and_after_save(name, tmp_path):
    directory = shutil.copytree(FORMAT_2 / name, tmp_path / "original")
    grounder = Grounder.load(directory, "cpu")
    outputs = run_fixture_requests(grounder)
    for key, expected_phrases in json.loads((directory / "outputs.json").read_text()).items():
        for phrase, expected in zip(outputs[key], expected_phrases, strict=True):
            assert phrase["text"] == expected["text"]
            # The backbone's int8 features vary slightly between CPUs.
            assert phrase["box"] == pytest.approx(expected["box"], abs=5)
            assert phrase["score"] == pytest.approx(expected["score"], abs=0.03)
    for output_directory in (tmp_path / "copy", directory):
        grounder.save(output_directory)
        assert json.loads((output_directory / CONFIG_FILE).read_text())["format_version"] == FORMAT_VERSION
        reloaded = Grounder.load(output_directory, "cpu")
        assert reloaded.config == grounder.config
        assert run_fixture_requests(reloaded) == outputs


@pytest.mark.slow
@pytest.mark.parametrize("job_fixture", ["finetune_job", "shipped_job"])
def test_format_2_run_resumes_only_on_same_inputs(request, job_fixture, data, capsys):
    job = request.getfixturevalue(job_fixture)
    for other_job in (replace(job, val=[data]), replace(job, init=str(FORMAT_2 / "g3raphground"))):
        with pytest.raises(GroundingError, match="other data or from another --init"):
            train(other_job)
    with pytest.raises(GroundingError, match="other settings"):
        train(replace(job, settings=FORMAT_2_SETTINGS))
    assert_resumes(job, capsys)
    assert [word.name for word in read_config(job.out).model.words] == ["zorp"]


@pytest.mark.slow
def test_format_2_run_resumes_after_init_is_saved_in_current_format(finetune_job, monkeypatch):
    Grounder.load(finetune_job.init, "cpu").save(finetune_job.init)
    run_until_interrupted(finetune_job, monkeypatch, 2)
    assert read_progress(finetune_job.out).history[0].loss == pytest.approx(
        json.loads((finetune_job.out / "losses.json").read_text())[0], rel=0.02
    )


@pytest.mark.slow
def test_format_2_run_resumes_after_shipped_weights_are_replaced(shipped_job, data, monkeypatch, capsys):
    replace_shipped_model()
    with pytest.raises(GroundingError, match="other settings"):
        train(replace(shipped_job, settings=["seed=1"]))
    run_until_interrupted(shipped_job, monkeypatch, 3)
    with pytest.raises(GroundingError, match="other data"):  # The state now has a digest of the data alone.
        train(replace(shipped_job, val=[data]))
    assert_resumes(shipped_job, capsys)
    assert Grounder.load(shipped_job.out, "cpu").config.model.width == 8


@pytest.mark.slow
def test_current_run_resumes_exactly_after_shipped_weights_are_replaced(
    shipped_job, data, tmp_path, monkeypatch
):
    reference, job = (replace(shipped_job, out=tmp_path / name) for name in ("reference", "resumed"))
    train(reference)
    run_until_interrupted(job, monkeypatch, 1)
    replace_shipped_model()
    with pytest.raises(GroundingError, match="other data"):
        train(replace(job, val=[data]))
    train(job)
    torch.testing.assert_close(read_last_weights(job.out), read_last_weights(reference.out), rtol=0, atol=0)
    for name in (WEIGHTS_FILE, CONFIG_FILE, "report/figures.json"):
        assert (job.out / name).read_bytes() == (reference.out / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("is_path_redacted", [False, True])
def test_format_2_run_with_paths_resumes_and_drops_them(
    data, tmp_path, monkeypatch, capsys, is_path_redacted
):
    output_directory = shutil.copytree(FORMAT_2 / "graphs_run", tmp_path / "run")
    if is_path_redacted:
        with safe_open(FORMAT_2 / "graphs_run" / STATE_FILE, "pt") as file:
            progress = json.loads(file.metadata()["progress"])
        digest = hashlib.sha256((FORMAT_2 / "g3raphground" / WEIGHTS_FILE).read_bytes()).hexdigest()
        progress["config"]["eye"] = f"sha256:{digest}"
        progress["config"]["backbone"]["glove"] = "word_vectors.txt"
        tensors = load_file(FORMAT_2 / "graphs_run" / STATE_FILE)
        save_file(tensors, output_directory / STATE_FILE, {"progress": json.dumps(progress)})
    monkeypatch.chdir(FORMAT_2)
    settings = [*FORMAT_2_SETTINGS, "eye=./g3raphground", f"backbone.glove={tmp_path / 'alice.txt'}"]
    job = TrainingJob(
        [data], output_directory, init="./lspn", recipe="reading", epochs=2, settings=settings, device="cpu"
    )
    with pytest.raises(GroundingError, match="other settings"):
        train(replace(job, settings=[*settings, "eye=./lspn"]))
    assert_resumes(job, capsys)
    for path_fragment in ("alice", "./g3raphground"):
        assert find_files_containing(output_directory, path_fragment) == []


@pytest.mark.parametrize(
    ("old_setting", "setting"),
    [
        ("batch_images=3", "batch_size=3"),
        ("warmup=0.5", "warmup_ratio=0.5"),
        ("made_per_image=1", "synthetic_per_image=1"),
        ("parts=eye", "trainable=region_head"),
        ("parts=graphs", "trainable=graphs"),
        ("eye=runs/eye", "region_head_checkpoint=runs/eye"),
        ("careful=true", "preserve_base_model=true"),
        ("leash=4", "l2_sp_weight=0.25"),
        ("leash=0", "l2_sp_weight=0"),
        ("mirror=false", "horizontal_flip=false"),
        ("drop_graphs=0", "graph_drop_rate=0"),
        ("save_seconds=5", "save_interval_seconds=5"),
        ("model.sighted=false", "model.use_region_head=false"),
        ("model.lookalikes=7", "model.negative_count=7"),
        ("model.off=rivals,like_edges,colours", "model.off=candidate_messages,category_edges,colors"),
    ],
)
def test_parse_setting_migrates_old_key(old_setting, setting):
    recipe = read_recipe("lspn")
    config = merge_recipes(recipe, parse_setting(old_setting))
    assert config == merge_recipes(recipe, parse_setting(setting)) != merge_recipes(recipe)


@pytest.mark.parametrize("setting", ["leash=-1", "leash=long", "parts=nose", "model=3"])
def test_invalid_old_setting_raises_grounding_error(setting):
    with pytest.raises(GroundingError, match="bad setting"):
        merge_recipes(read_recipe("lspn"), parse_setting(setting))


def test_read_recipe_migrates_old_names_and_files(tmp_path):
    assert read_recipe("eye") == read_recipe("region-head")
    assert read_recipe("reading") == read_recipe("graphs")
    (tmp_path / "mine.toml").write_text(
        'parts = "eye"\nleash = 2\n[model]\nsighted = true\noff = ["rivals"]\n'
    )
    assert read_recipe(str(tmp_path / "mine.toml")) == {
        "trainable": "region_head",
        "l2_sp_weight": 0.5,
        "model": {"use_region_head": True, "off": ["candidate_messages"]},
    }
