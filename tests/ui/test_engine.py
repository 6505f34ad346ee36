import threading

import pytest
from PIL import Image

from grounding import GroundingError, Request
from grounding.backbones.cache import get_embedding_cache
from grounding.preprocessing.image import load_image
from grounding.ui import model_registry, zerogpu
from grounding.ui.engine import InferenceEngine
from helpers.app import CAPTION, IMAGE_PATH, TIMEOUT_SECONDS

LINES = ["the spoon on the saucer", "a cup", "the foam in the cup on the table"]


def test_engine_limits_threads_to_cpu_quota(monkeypatch):
    thread_counts = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("grounding.utils.threads.cpu_count", lambda: 63)
    monkeypatch.setattr("torch.get_num_threads", lambda: 64)
    monkeypatch.setattr("torch.set_num_threads", thread_counts.append)
    monkeypatch.setattr(model_registry.ModelRegistry, "load_all_models", lambda _: None)
    InferenceEngine(device="cpu")
    assert thread_counts == [63]


@pytest.mark.slow
def test_engine_grounds_lines_independently_and_cuts_their_edges(engine, grounder):
    (run,) = engine.ground([grounder.name], [Request(IMAGE_PATH, line, [(0, len(line))]) for line in LINES])
    merged, graph = run.result, run.result.explanation.graph
    assert [merged.caption[phrase.start : phrase.end] for phrase in merged.phrases] == LINES
    assert all(graph.caption[node.start : node.end] == node.text for node in graph.nodes)
    for index, line in enumerate(LINES):
        expected = grounder.ground(IMAGE_PATH, line, [(0, len(line))])
        assert merged.phrases[index].score == pytest.approx(expected.phrases[0].score, abs=1e-3)
        expected_boxes = expected.explanation.predicted_boxes[0]
        assert merged.explanation.predicted_boxes[index] == pytest.approx(expected_boxes, abs=0.5)
    line_indices = [graph.caption.count("\n", 0, node.start) for node in graph.nodes]
    assert graph.relations
    assert all(line_indices[edge.subject] == line_indices[edge.object] for edge in graph.relations)

    *kept_edges, cut_edge = graph.relations
    changed = engine.what_if(run, [len(kept_edges)], []).explanation
    if changed.propagation:
        assert changed.propagation.edges.tolist() == [[edge.subject, edge.object] for edge in kept_edges]
    else:
        pair = cut_edge.subject, cut_edge.object
        assert changed.adjacency[pair] == 0 < merged.explanation.adjacency[pair]


@pytest.mark.slow
def test_precomputed_embedding_supplies_attention_without_backbone(engine, monkeypatch):
    engine.prepare_models(["lspn"])
    backbone = engine.get_grounder("lspn").backbone
    image = load_image(Image.open(IMAGE_PATH).resize((690, 300)))
    (embedding,) = zerogpu._encode_images(backbone, [image], False)
    get_embedding_cache(backbone).store_features([image], False, [embedding])
    for method in ("encode_images", "compute_attention"):
        monkeypatch.setattr(type(backbone), method, lambda *_: pytest.fail("The backbone ran."))
    for run in engine.ground(["g3raphground", "lspn"], [Request(image, CAPTION)]):
        assert sum(map(len, run.result.attention_provider())) == len(embedding.boxes)
        assert run.result.heatmap().max() > 0


@pytest.mark.slow
def test_engine_reports_download_progress_and_retries_failed_load(monkeypatch, tmp_path):
    progress_seen = threading.Event()

    def fail_during_download(*_):
        blobs_directory = tmp_path / "models--a--b" / "blobs"
        blobs_directory.mkdir(parents=True)
        (blobs_directory / "c.incomplete").write_bytes(bytes(3_000_000))
        progress_seen.wait(TIMEOUT_SECONDS)
        raise GroundingError("No connection.")

    with monkeypatch.context() as patch:
        patch.setattr("grounding.ui.engine.HF_HUB_CACHE", tmp_path)
        patch.setattr(model_registry, "Grounder", fail_during_download)
        engine = InferenceEngine(device="cpu")
        with pytest.raises(GroundingError, match="No connection"):
            for status in engine.iter_loading_status():
                if "3 MB so far" in status:
                    progress_seen.set()
    assert progress_seen.is_set()
    assert engine.ground(["lspn"], [Request(IMAGE_PATH, CAPTION)])[0].result.phrases
    assert not list(engine.iter_loading_status())
