"""The app on ZeroGPU: the real `spaces` package, and a mock of its scheduler on loopback."""

import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import psutil
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image

from grounding.storage.resources import CHECKPOINTS
from grounding.ui.zerogpu import GPU_SECONDS, MIN_VIEW_COUNT
from helpers.app import (
    CAPTION,
    IMAGE_PATH,
    SPOON_BOX,
    TIMEOUT_SECONDS,
    make_prompt,
    read_reply,
    stream_events,
    upload_bytes,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="`spaces` runs ZeroGPU on Linux only."),
]

TOKEN = "a.e30.c"
HEADERS = {"X-IP-Token": TOKEN}
GRANT = {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "none", "allowToken": "yes"}
IMAGE_NUMBERS = itertools.count()


class SchedulerHandler(BaseHTTPRequestHandler):
    """Replies with `server.responses[path]`: a (status, JSON) pair, or "queue". The default is `GRANT`."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        url = urlsplit(self.path)
        self.server.calls.append((url.path, dict(parse_qsl(url.query))))
        response = self.server.responses.get(url.path, (200, GRANT))
        self.send_response(200 if response == "queue" else response[0])
        self.send_header("Content-Type", "text/event-stream" if response == "queue" else "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        with suppress(ConnectionError):
            if response == "queue":
                self.stream_queue_events()
            else:
                self.write_chunk(json.dumps(response[1]))
            self.write_chunk("")

    def stream_queue_events(self):
        try:
            while not self.server.gpu_available.wait(0.05):
                self.write_chunk("event: ping\n\n")
        except ConnectionError:
            self.server.queue_left.set()
            raise
        self.write_chunk(f"event: succeeded\ndata: {json.dumps(GRANT)}\n\n")

    def write_chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def scheduler():
    """`calls` lists each request's path and parameters."""
    with ThreadingHTTPServer(("127.0.0.1", 0), SchedulerHandler) as server:
        server.url, server.calls, server.responses = f"http://127.0.0.1:{server.server_port}", [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def space(scheduler, tmp_path_factory):
    """A Space that also offers a damaged model. It has `url`, `directory` and the calls `startup_calls`."""
    directory = tmp_path_factory.mktemp("space")
    (directory / "cgroup").write_text("0::/space\n")
    (shutil.copytree(CHECKPOINTS / "lspn", directory / "damaged") / "model.safetensors").write_bytes(
        b"truncated"
    )
    environment = {
        "SPACES_ZERO_GPU": "true",
        "SPACES_ZERO_DEVICE_API_URL": scheduler.url,
        "ZEROGPU_OFFLOAD_DIR": directory / "packed",
        "ZEROGPU_MMAP_AUTOPRUNE_PATTERN": directory / "nothing",  # Or it deletes the downloaded backbone.
        "ZEROGPU_PROC_SELF_CGROUP_PATH": directory / "cgroup",
        "GRADIO_SERVER_NAME": "127.0.0.1",
        "GRADIO_TEMP_DIR": directory,
        "GROUNDING_MODELS": directory / "damaged",
        "TEST_OVERRIDES_PATH": directory / "overrides.json",
        "PYTHONPATH": Path(__file__).parents[2],
    }
    command = [sys.executable, "-u", Path(__file__).with_name("zerogpu_app.py")]
    with psutil.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next((match[0] for line in process.stdout if (match := re.search(r"http://\S+", line))), "")
            assert url, "The app did not start."
            yield SimpleNamespace(url=url, directory=directory, startup_calls=list(scheduler.calls))
        finally:
            for child in [*process.children(recursive=True), process] if process.poll() is None else []:
                child.kill()


@pytest.fixture(autouse=True)
def reset_state(space, scheduler):
    scheduler.calls, scheduler.responses = [], {}
    scheduler.gpu_available, scheduler.queue_left = threading.Event(), threading.Event()
    override_constants(space)
    yield
    scheduler.gpu_available.set()


@pytest.fixture
def client(space):
    client = Client(space.url, verbose=False, headers=HEADERS, httpx_kwargs={"timeout": 120})
    yield client
    client.close()


def override_constants(space, **overrides):
    """By default any new image uses a GPU, and no timeout expires on a slow machine."""
    defaults = {
        "MIN_VIEW_COUNT": 1,
        "GPU_SECONDS": TIMEOUT_SECONDS,
        "QUEUE_TIMEOUT_SECONDS": TIMEOUT_SECONDS,
        "COOLDOWN_SECONDS": 3600,
    }
    (space.directory / "overrides.json").write_text(json.dumps(defaults | overrides))


def create_image_bytes():
    """The example image, with a digest that the server has not cached."""
    buffer = io.BytesIO()
    Image.open(IMAGE_PATH).save(buffer, "JPEG", quality=95, comment=str(next(IMAGE_NUMBERS)))
    return buffer.getvalue()


def upload_image(space):
    return upload_bytes(space.url, create_image_bytes())


def call_endpoint(space, name, **message):
    return read_reply(stream_events(space.url, name, message, HEADERS))


def request_answer(space, image_path, model="lspn", **fields):
    prompt = make_prompt(image_path=image_path, **fields)
    return call_endpoint(space, "answer", question=prompt, models=[model])


def get_device(reply):
    return re.search(r"\d ms on ([\w ]+)", reply["html"])[1]


def get_scheduled_runs(scheduler):
    return [parameters for path, parameters in scheduler.calls if path == "/schedule"]


def test_startup_packs_weights_and_reserves_no_gpu(space):
    assert space.startup_calls == [("/startup-report", {})]
    assert sum(path.stat().st_size for path in (space.directory / "packed").iterdir()) > 10**8


def test_api_request_uses_one_run_of_the_visitors_quota(client, scheduler, tmp_path, grounder):
    (path := tmp_path / "a.jpg").write_bytes(create_image_bytes())
    answer = client.submit(handle_file(path), CAPTION, grounder.name, api_name="/ground").result(
        TIMEOUT_SECONDS
    )
    expected = grounder.ground(path, CAPTION).to_dict()
    assert [p["text"] for p in answer["phrases"]] == [p["text"] for p in expected["phrases"]]
    # The library encoded the image at int8, and the Space did not.
    assert answer["phrases"][0]["boxes"][0] == pytest.approx(expected["phrases"][0]["boxes"][0], abs=15)
    (run,) = get_scheduled_runs(scheduler)
    assert run["token"] == TOKEN and GPU_SECONDS <= int(run["durationSeconds"]) <= 2 * GPU_SECONDS
    assert scheduler.calls[-1] == ("/release", {"allowToken": "yes", "fail": "false"})


@pytest.mark.parametrize(
    ("content", "caption", "model", "message"),
    [
        (create_image_bytes(), " ", "lspn", "The caption is empty"),
        (create_image_bytes(), "a" * 5000, "lspn", "characters, and the limit"),
        (create_image_bytes(), "A dog. " * 200, "lspn", "phrases, and the limit"),
        (create_image_bytes(), CAPTION, "damaged", "cannot load the model 'damaged'"),
        (IMAGE_PATH.read_bytes()[:-3000], CAPTION, "lspn", "damaged or cut short"),
        (b"%PDF-1.7", CAPTION, "lspn", "not a readable JPEG"),
    ],
    ids=["blank", "long", "many phrases", "damaged model", "truncated", "pdf"],
)
def test_invalid_api_input_uses_no_run(client, scheduler, tmp_path, content, caption, model, message):
    (path := tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(AppError, match=message):
        client.submit(handle_file(path), caption, model, api_name="/ground").result(TIMEOUT_SECONDS)
    assert not scheduler.calls


def test_invalid_page_input_uses_no_run(space, scheduler):
    image_path = upload_image(space)
    assert (
        "no words" in request_answer(space, image_path, mode="marked", text="A cup[ ]and a spoon")["refusal"]
    )
    assert (
        "longer than the limit" in request_answer(space, image_path, mode="names", text="a" * 300)["refusal"]
    )
    for name, boxes in (("the", [SPOON_BOX]), ("wumple", []), ("wumple", [[0, 0, 9000, 9000]])):
        support_set = {"name": name, "examples": [{"photo": image_path, "boxes": boxes}]}
        assert call_endpoint(space, "teach", model="lspn", lessons=[support_set])["refusal"]
    assert not scheduler.calls


def test_only_the_first_tiled_request_for_an_image_uses_a_run(space, scheduler):
    override_constants(space, MIN_VIEW_COUNT=MIN_VIEW_COUNT)
    image_path = upload_image(space)
    assert get_device(request_answer(space, image_path)) == "CPU" and not scheduler.calls
    assert get_device(request_answer(space, image_path, closer=True)) == "GPU and CPU"
    for fields in ({"model": "g3raphground"}, {"text": "a spoon"}, {"mode": "names", "text": "cup, spoon"}):
        assert get_device(request_answer(space, image_path, closer=True, **fields)) == "CPU"
    request = {
        "question": {"photo": image_path, "text": CAPTION, "closer": True},
        "model": "lspn",
        "threshold": 0.1,
    }
    for view in ("heatmap", "steps", "propagation"):
        assert "gv-map" in call_endpoint(space, "figure", **request, view=view)["html"]
    assert "gv-figure" in call_endpoint(space, "figure", **request, view="what_if", cut=[0])["html"]
    assert call_endpoint(space, "masks", **request)["phrases"][0][0].startswith("data:image/png")
    assert len(get_scheduled_runs(scheduler)) == 1


def test_figure_of_an_uncached_answer_uses_no_run(space, scheduler):
    prompt = make_prompt(image_path=upload_image(space))
    assert "gv-figure" in call_endpoint(space, "figure", question=prompt, model="lspn", threshold=0)["html"]
    assert not scheduler.calls


def test_teaching_encodes_all_new_images_in_one_run(space, scheduler):
    examples = [{"photo": upload_image(space), "boxes": [SPOON_BOX]} for _ in range(2)]
    for name in ("blick", "wumple"):
        support_set = {"name": name, "examples": examples}
        words = call_endpoint(space, "teach", model="lspn", lessons=[support_set])["words"]
    assert call_endpoint(space, "model", model="lspn", words=words)["name"] == "my-model.zip"
    taught, untaught = (
        request_answer(space, examples[1]["photo"], text="a wumple on a saucer", words=known_words)
        for known_words in (words, [])
    )
    assert taught["runs"][0]["phrases"][0]["score"] > untaught["runs"][0]["phrases"][0]["score"]
    assert [run["token"] for run in get_scheduled_runs(scheduler)] == [TOKEN]


@pytest.mark.parametrize(
    "response",
    [(429, {"left": 0, "wait": 3600}), (429, {"left": 90, "wait": 0}), (401, {}), (503, {})],
    ids=["seconds quota", "run quota", "expired token", "no gpu"],
)
def test_refusal_falls_back_to_cpu_without_a_cooldown(space, scheduler, response):
    scheduler.responses["/schedule"] = response
    for run_count in (1, 2):
        reply = request_answer(space, upload_image(space))
        assert get_device(reply) == "CPU" and reply["logs"] == ["No GPU is available. Using the CPU."]
        assert len(get_scheduled_runs(scheduler)) == run_count


def test_queued_visitor_is_notified_and_blocks_no_other_visitor(space, scheduler):
    scheduler.responses["/schedule"] = "queue"
    prompt = make_prompt(image_path=upload_image(space))
    events = stream_events(space.url, "answer", {"question": prompt, "models": ["lspn"]}, HEADERS)
    assert next(event["log"] for event in events if "log" in event).startswith("Waiting for a GPU")
    other_reply = request_answer(space, upload_image(space))
    assert get_device(other_reply) == "CPU" and not other_reply["logs"]
    scheduler.gpu_available.set()
    assert get_device(read_reply(events)) == "GPU and CPU"


@pytest.mark.parametrize(
    "responses",
    [{"/schedule": (500, {})}, {"/schedule": (200, GRANT | {"idle": False}), "/allow": (500, {})}],
    ids=["scheduler", "worker"],
)
def test_failure_falls_back_to_cpu(space, scheduler, responses):
    scheduler.responses = responses
    assert get_device(request_answer(space, upload_image(space))) == "CPU"
    assert len(get_scheduled_runs(scheduler)) == 1


def test_queue_timeout_falls_back_to_cpu_leaves_the_queue_and_starts_the_cooldown(space, scheduler):
    override_constants(space, QUEUE_TIMEOUT_SECONDS=0)
    scheduler.responses["/schedule"] = "queue"
    assert get_device(request_answer(space, upload_image(space))) == "CPU"
    assert scheduler.queue_left.wait(TIMEOUT_SECONDS)
    assert get_device(request_answer(space, upload_image(space))) == "CPU"
    assert [path for path, _ in scheduler.calls] == ["/schedule"]
