"""The running server, without a browser: its API, its request filter and its scheduling."""

import io
import json
import os
import shutil
import socket
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import ExifTags, Image

from grounding import GroundingError
from grounding.storage.resources import CHECKPOINTS
from grounding.ui import uploads
from grounding.ui.model_registry import ModelRegistry
from grounding.ui.page import MAX_QUEUE_SIZE
from grounding.ui.rendering import EXAMPLES
from grounding.ui.scheduler import MAX_EXPENSIVE_REQUESTS, THREAD_COUNTS, get_concurrency_limit
from grounding.ui.server import MAX_BODY_BYTES, start
from grounding.ui.uploads import MAX_UPLOAD_BYTES, RETENTION_SECONDS, get_upload_directory
from helpers.app import (
    CAPTION,
    IMAGE_PATH,
    TIMEOUT_SECONDS,
    make_prompt,
    read_reply,
    stream_events,
    upload_bytes,
    wait_until,
)

pytestmark = pytest.mark.slow

MANY_CLASS_NAMES = [f"a red cup {index}" for index in range(1500)]


@pytest.fixture(scope="module")
def client(app):
    with closing(create_client(app)) as client:
        yield client


def create_client(app):
    return Client(app.local_url, verbose=False, httpx_kwargs={"timeout": TIMEOUT_SECONDS})


def call_ground(client, image_path=IMAGE_PATH, caption=CAPTION, model="lspn"):
    return client.predict(handle_file(image_path), caption, model, api_name="/ground")


def call_over_http(app, name, body):
    """Call the API as `curl` does, and return the event stream's text."""
    url = f"{app.local_url}gradio_api/call/{name}"
    event_id = httpx.post(url, json=body, timeout=TIMEOUT_SECONDS).json()["event_id"]
    return httpx.get(f"{url}/{event_id}", timeout=TIMEOUT_SECONDS).text


def call_endpoint(app, endpoint, message):
    return read_reply(stream_events(app.local_url, endpoint, message))


def test_ground_api_matches_library(client, grounder):
    assert call_ground(client, model=grounder.name) == grounder.ground(IMAGE_PATH, CAPTION).to_dict()


def test_detect_api_matches_library(client, grounder):
    names = ["cup", "tea_spoon"]
    reply = client.predict(handle_file(IMAGE_PATH), names, grounder.name, api_name="/detect")
    assert reply == grounder.detect(IMAGE_PATH, names).to_dict()


def test_detect_api_rejects_names_that_are_not_a_list(client):
    with pytest.raises(AppError, match="must be a list"):
        client.predict(handle_file(IMAGE_PATH), "cup", api_name="/detect")


def test_api_lists_only_public_endpoints(client):
    info = client.view_api(return_format="dict", print_info=False)
    assert list(info["named_endpoints"]) == ["/ground", "/detect"] and not info["unnamed_endpoints"]
    names = [parameter["parameter_name"] for parameter in info["named_endpoints"]["/ground"]["parameters"]]
    assert names == ["image", "caption", "model"]
    assert client.predict(image=handle_file(IMAGE_PATH), caption="a cup", api_name="/ground")["phrases"]


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "rotated JPEG", "16-bit PNG"])
def test_api_decodes_uploads_like_library(client, engine, tmp_path, image_format):
    image, path = Image.open(IMAGE_PATH), tmp_path / "image ü.jpg"
    if image_format == "rotated JPEG":
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        image.rotate(90, expand=True).save(path, exif=exif)
    elif image_format == "16-bit PNG":
        Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(path, "PNG")
    else:
        image.reduce(2).save(path, image_format)
    reply = call_ground(client, path)
    engine.prepare_models(["lspn"])
    assert reply == engine.get_grounder("lspn").ground(path, CAPTION).to_dict()
    assert reply["width"] / reply["height"] == 1.5


@pytest.mark.parametrize(
    ("content", "caption", "model", "message"),
    [
        (b"%PDF-1.7", CAPTION, "lspn", "The image is not a readable JPEG"),
        (b"", CAPTION, "lspn", "The image is an empty file."),
        (IMAGE_PATH.read_bytes()[:3000], CAPTION, "lspn", "The image is damaged or cut short."),
        (IMAGE_PATH.read_bytes(), " ", "lspn", "The caption is empty."),
        (IMAGE_PATH.read_bytes(), 7, "lspn", "The caption must be text"),
        (IMAGE_PATH.read_bytes(), CAPTION, str(CHECKPOINTS / "lspn"), "This server offers these models"),
        (IMAGE_PATH.read_bytes(), CAPTION, ["lspn"], "This server offers these models"),
    ],
    ids=["pdf", "empty", "truncated", "blank", "number", "path", "list"],
)
def test_api_returns_error_message_for_invalid_input(client, tmp_path, content, caption, model, message):
    path = tmp_path / "a.jpg"
    path.write_bytes(content)
    with pytest.raises(AppError, match=f"^{message}"):
        call_ground(client, path, caption, model)


def test_api_offers_extra_models_by_name(client):
    assert [call_ground(client, model=name)["model"] for name in ("extra", "lspn-2")] == ["extra", "lspn-2"]


def test_api_works_over_plain_http(app):
    image = {
        "path": upload_bytes(app.local_url, IMAGE_PATH.read_bytes()),
        "meta": {"_type": "gradio.FileData"},
    }
    stream = call_over_http(app, "ground", {"data": [image, "a café’s cup", "lspn"]})
    assert json.loads(stream.split("data: ")[-1])[0]["caption"] == "a café’s cup"


def test_concurrent_clients_get_their_results(app):
    def send_requests(index):
        captions = [f"{index} cups and {count} hats" for count in range(3)]
        with closing(create_client(app)) as client:
            replies = [call_ground(client, EXAMPLES[index].image_path, caption) for caption in captions]
        return [(reply["caption"], reply["width"]) for reply in replies]

    for index, replies in enumerate(ThreadPoolExecutor(4).map(send_requests, range(4))):
        width = Image.open(EXAMPLES[index].image_path).width
        assert replies == [(f"{index} cups and {count} hats", width) for count in range(3)]


@pytest.mark.parametrize("endpoint", ["answer", "figure", "file", "masks", "detect"])
def test_expensive_requests_block_no_ordinary_request(app, client, blocked_detect, monkeypatch, endpoint):
    monkeypatch.setattr("grounding.ui.rendering.compute_mask_windows", lambda *_: [])  # SAM is slow to load.
    fields = {"models": ["lspn"], "model": "lspn", "threshold": 0.5, "file": "json"}

    def send_expensive_request():
        if endpoint == "detect":
            return str(
                client.submit(handle_file(IMAGE_PATH), MANY_CLASS_NAMES, api_name="/detect").exception()
            )
        prompt = make_prompt(",".join(MANY_CLASS_NAMES), mode="names")
        return call_endpoint(app, endpoint, {"question": prompt, **fields})["refusal"]

    with ThreadPoolExecutor(MAX_EXPENSIVE_REQUESTS + 1) as executor:
        try:
            futures = [executor.submit(send_expensive_request) for _ in range(MAX_EXPENSIVE_REQUESTS + 1)]
            (refused,), pending = wait(futures, TIMEOUT_SECONDS, FIRST_COMPLETED)
            assert "busy with other large requests" in refused.result()
            assert blocked_detect.started.wait(TIMEOUT_SECONDS)
            message = {"question": make_prompt(f"A cup near the {endpoint}"), **fields}
            for ordinary_endpoint in ("answer", "figure", "file", "masks"):
                assert "refusal" not in call_endpoint(app, ordinary_endpoint, message)
            assert call_ground(client)["phrases"]
            assert len(blocked_detect.calls) == 1 and not any(future.done() for future in pending)
        finally:
            blocked_detect.release.set()
    assert [future.result() for future in pending] == ["Released."] * MAX_EXPENSIVE_REQUESTS


def test_gradio_has_a_thread_for_every_slot(app):
    assert sum(map(get_concurrency_limit, THREAD_COUNTS)) <= app.max_threads


def test_waiting_request_is_dropped_when_client_disconnects(app, blocked_detect):
    def start_request(name):
        message = {"question": make_prompt(name, mode="names"), "models": ["lspn"]}
        events = stream_events(app.local_url, "answer", message)
        next(event for event in events if event["msg"] == "process_starts")
        return events

    running = start_request("cup")
    assert blocked_detect.started.wait(TIMEOUT_SECONDS)
    start_request("spoon").close()
    wait_until(lambda: app._queue.get_active_worker_count() == 1)
    blocked_detect.release.set()
    assert read_reply(running)["refusal"] == read_reply(start_request("table"))["refusal"] == "Released."
    assert blocked_detect.calls == [["cup"], ["table"]]


def test_server_opens_no_url_and_no_local_file(app, client, mock_server, tmp_path, monkeypatch):
    fetches = []

    def serve_image(*request):
        fetches.append(request)
        return 200, {}, IMAGE_PATH.read_bytes()

    # Gradio rejects loopback too, but only when it resolves the host in order to fetch from it.
    monkeypatch.setattr("safehttpx.async_validate_url", fetches.append)
    with mock_server(serve_image) as port:
        url, private_path = f"http://127.0.0.1:{port}/a.jpg", shutil.copy(IMAGE_PATH, tmp_path)
        traversal_path = f"{get_upload_directory()}/{'../' * 12}{private_path}"
        for image in (handle_file(url), private_path, {"path": traversal_path}):
            with pytest.raises(AppError, match="must be uploaded"):
                client.predict(image, CAPTION, "lspn", api_name="/ground")
        with pytest.raises(AppError, match="must be text"):
            client.predict(handle_file(IMAGE_PATH), handle_file(url), "lspn", api_name="/ground")
        body = {"image": handle_file(url), "caption": "a"}
        assert "must be uploaded" in call_over_http(app, "v2/ground", body)
        upload_path = upload_bytes(app.local_url, b"another client's file")
        for route in (f"file={private_path}", f"file={upload_path}", f"file={url}", f"file/{url}"):
            assert httpx.get(f"{app.local_url}gradio_api/{route}").status_code == 404
    assert not fetches


@pytest.mark.parametrize("has_length", [True, False], ids=["content length", "chunked"])
def test_request_filter_limits_every_body(app, has_length):
    upload_route = "/gradio_api/upload"
    routes = {path for path, methods in app.app.openapi()["paths"].items() if "post" in methods}
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    with httpx.Client(base_url=app.local_url, headers=headers, timeout=TIMEOUT_SECONDS) as http:

        def post_form(route, byte_count):
            form = b'--b\r\nContent-Disposition: form-data; name="text"\r\n\r\n' + b" " * byte_count
            return http.post(route, content=form if has_length else iter([form])).status_code

        statuses = {route: post_form(route, MAX_BODY_BYTES) for route in routes - {upload_route}}
        assert set(statuses.values()) == {404, 413} and statuses["/gradio_api/queue/join"] == 413
        assert post_form(upload_route, MAX_UPLOAD_BYTES + MAX_BODY_BYTES) == 413


@pytest.mark.parametrize("body", [b"", b"\xff{", b"[" * 100_000], ids=["empty", "bytes", "nested"])
def test_request_filter_rejects_body_that_is_not_json(app, body):
    assert httpx.post(f"{app.local_url}gradio_api/queue/join", content=body).status_code == 400


def test_request_filter_blocks_routes_that_write_files(app, client):
    call_ground(client)
    paths_before = set(get_upload_directory().parent.rglob("*"))
    for prefix in ("", "behind/a/proxy/"):
        api = f"{app.local_url}{prefix}gradio_api"
        assert httpx.get(f"{api}/deep_link", params={"session_hash": client.session_hash}).status_code == 404
        assert httpx.post(f"{api}/process_recording", files={"video": b"video"}).status_code == 404
    assert set(get_upload_directory().parent.rglob("*")) == paths_before


def test_server_defaults_are_safe_in_public(app):
    assert app.local_url.startswith("http://127.0.0.1:") and not app.analytics_enabled
    assert app._queue.max_size == MAX_QUEUE_SIZE and app.delete_cache[1] == RETENTION_SECONDS
    assert httpx.post(f"{app.local_url}gradio_api/run/ground", json={"data": []}).status_code == 404
    files = {"files": io.BytesIO(bytes(MAX_UPLOAD_BYTES + 1))}
    response = httpx.post(f"{app.local_url}gradio_api/upload", files=files, timeout=TIMEOUT_SECONDS)
    assert response.status_code == 413


def test_app_config_is_plain_json(app):
    """Gradio copies it for each client."""
    assert json.loads(json.dumps(app.config))["title"] == "Grounding"


def test_start_raises_grounding_error_for_busy_port(app, monkeypatch):
    monkeypatch.setattr(ModelRegistry, "load_all_models", lambda _: None)
    with pytest.raises(GroundingError, match="cannot listen"):
        start(device="cpu", port=app.server_port)


def test_server_listens_before_models_are_loaded(monkeypatch, tmp_path):
    import spaces  # noqa: F401  Every Space has it, also without ZeroGPU.

    page_served, models_loaded = threading.Event(), threading.Event()

    def load_after_first_request(_):
        page_served.wait(TIMEOUT_SECONDS)
        models_loaded.set()

    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr(ModelRegistry, "load_all_models", load_after_first_request)
    with closing(start(device="cpu")) as app:
        try:
            assert httpx.get(app.local_url, timeout=60).is_success and not models_loaded.is_set()
        finally:
            page_served.set()
    assert models_loaded.wait(TIMEOUT_SECONDS)


def test_upload_cleanup_deletes_files_that_gradio_does_not_track(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr(uploads, "CLEANUP_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(ModelRegistry, "load_all_models", lambda _: None)
    with closing(start(device="cpu")) as app:
        directory = get_upload_directory()
        with socket.create_connection(("127.0.0.1", app.server_port)) as connection:
            connection.sendall(
                b"POST /gradio_api/upload HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9999\r\n"
                b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
                b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.jpg"\r\n\r\n'
            )
            (partial_upload,) = wait_until(lambda: list(directory.glob("*")))
        empty_directory, other_app_file = directory / "empty", tmp_path / "other app"
        empty_directory.mkdir()
        other_app_file.touch()
        new_upload = upload_bytes(app.local_url, b"new")
        for path in (partial_upload, empty_directory, other_app_file):
            os.utime(path, (0, 0))
        wait_until(lambda: not empty_directory.exists() and not partial_upload.exists())
        assert other_app_file.exists() and Path(new_upload).exists()
