"""The HTTP API of the running server."""

import socket
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import httpx
import pytest
from starlette.testclient import TestClient

from grounding import GroundingError
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.ui import access_log, http_api
from grounding.ui.engine import InferenceEngine
from grounding.ui.http_schemas import ResultBody
from grounding.ui.model_registry import ModelRegistry
from grounding.ui.scheduler import MAX_EXPENSIVE_REQUESTS, get_concurrency_limit
from grounding.ui.server import MAX_BODY_BYTES
from grounding.ui.uploads import MAX_UPLOAD_BYTES, get_upload_directory
from helpers.app import CAPTION, IMAGE_PATH, TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.slow

IMAGE_BYTES = IMAGE_PATH.read_bytes()


@pytest.fixture(scope="module")
def client(app):
    with httpx.Client(base_url=app.local_url, timeout=TIMEOUT_SECONDS) as client:
        wait_until(lambda: client.get("/health").is_success)
        yield client


def post_form(client, route, image=IMAGE_BYTES, **fields):
    return client.post(f"/v1/{route}", files={"image": ("image ü.jpg", image)}, data=fields)


def wait_for_log_line(caplog, text):
    """The line is written after the response is sent."""

    def find_lines():
        lines = [record.getMessage() for record in caplog.records if record.name == access_log.logger.name]
        return [line for line in lines if text in line]

    (line,) = wait_until(find_lines)
    return line


def list_uploads():
    return list(get_upload_directory().rglob("*"))


@pytest.mark.parametrize("options", [{}, {"threshold": 0.0}, {"threshold": 0.9, "closer": True}], ids=str)
def test_routes_match_library(client, grounder, options):
    fields = {"model": grounder.name, **options}
    ground_body = post_form(client, "ground", caption=CAPTION, **fields).json()
    assert ground_body == grounder.ground(IMAGE_PATH, CAPTION, **options).to_dict()
    detect_body = post_form(client, "detect", names="cup, zebra", **fields).json()
    assert detect_body == grounder.detect(IMAGE_PATH, ["cup", "zebra"], **options).to_dict()
    assert ResultBody.model_validate(ground_body).phrases and ResultBody.model_validate(detect_body).phrases
    assert not list_uploads()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["cup", "tea_spoon"], ["cup", "tea spoon"]),
        ("cup; café, Cup", ["cup", "café"]),
        ("\ufeffcup\r\nspoon\r\n", ["cup", "spoon"]),
        ('["small, white cup", "spoon"]', ["small, white cup", "spoon"]),
    ],
    ids=["repeated fields", "separators", "text file", "JSON"],
)
def test_detect_parses_names(client, names, expected):
    phrases = post_form(client, "detect", names=names).json()["phrases"]
    assert [phrase["text"] for phrase in phrases] == expected


@pytest.mark.parametrize(
    ("route", "fields", "detail"),
    [
        ("ground", {}, "caption: Field required"),
        ("ground", {"caption": " "}, "The caption is empty."),
        ("ground", {"caption": "a" * 4001}, "The caption has 4,001 characters"),
        ("ground", {"caption": "a cup", "threshold": "1.5"}, "threshold: "),
        ("ground", {"caption": "a cup", "threshold": "nan"}, "threshold: "),
        ("ground", {"caption": "a cup", "treshold": "0.5"}, "treshold: Extra inputs"),
        ("ground", {"caption": "a cup", "closer": "maybe"}, "closer: "),
        ("ground", {"caption": "a cup", "model": "checkpoints/lspn"}, "model: expected one of g3raphground"),
        ("ground", {"caption": "a cup", "image": b"%PDF-1.7"}, "The image is not a readable JPEG"),
        ("ground", {"caption": "a cup", "image": b""}, "The image is an empty file."),
        ("detect", {"names": "cup", "image": IMAGE_BYTES[:3000]}, "The image is damaged or cut short."),
        ("detect", {}, "names: Field required"),
        ("detect", {"names": "['cup']"}, "names: a value that starts with '['"),
        ("detect", {"names": ["cup"] * 1501}, "Give from 1 to 1,500 names."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_field_returns_422(client, route, fields, detail):
    response = post_form(client, route, **fields)
    assert response.status_code == 422 and response.json()["detail"].startswith(detail)
    assert not list_uploads()


@pytest.mark.parametrize(
    ("method", "path", "options", "status_code", "detail"),
    [
        ("GET", "/v1/ground", {}, 405, "Method Not Allowed"),
        ("POST", "/v1/segment", {}, 404, "Not Found"),
        ("POST", "/v1/ground", {}, 422, "image: Field required"),
        ("POST", "/v1/ground", {"json": {"caption": "a cup"}}, 415, "multipart/form-data"),
        ("POST", "/v1/ground", {"data": {"image": "a.jpg", "caption": "a cup"}}, 422, "a file upload"),
        ("POST", "/v1/ground?threshold=0", {"files": {"image": b"a"}}, 422, "query string"),
        ("POST", "/v1/ground", {"files": [("image", b"a"), ("image", b"b")]}, 400, "Too many files"),
        ("POST", "/v1/ground", {"headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
    ],
)
def test_invalid_request_returns_json_error(client, method, path, options, status_code, detail):
    response = client.request(method, path, **options)
    assert response.status_code == status_code and detail in response.json()["detail"]


def test_oversized_request_returns_413(client):
    max_body_bytes = MAX_UPLOAD_BYTES + MAX_BODY_BYTES
    for byte_count in (MAX_UPLOAD_BYTES + 1, max_body_bytes):
        response = post_form(client, "ground", bytes(byte_count), caption=CAPTION)
        assert response.status_code == 413 and "64 MiB" in response.json()["detail"]
    chunks = [
        b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n',
        bytes(max_body_bytes),
    ]
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = client.post("/v1/ground", content=iter(chunks), headers=headers)
    assert response.status_code == 413 and response.json()["detail"]
    assert post_form(client, "detect", names=["a" * MAX_BODY_BYTES, "b"]).status_code == 413
    assert not list_uploads()


def test_unexpected_error_returns_500_without_its_message(client, monkeypatch):
    def raise_error(*_, **__):
        raise RuntimeError("/private/path")

    monkeypatch.setattr("grounding.grounder.Grounder.detect", raise_error)
    # The server closes the connection after an exception, so it must not return to the pool.
    with httpx.Client(base_url=client.base_url, timeout=TIMEOUT_SECONDS) as separate_client:
        response = post_form(separate_client, "detect", names="cup")
    assert response.status_code == 500 and "private" not in response.json()["detail"]
    assert not list_uploads()


def test_expensive_requests_are_limited_and_block_no_ordinary_request(client, blocked_detect):
    names = [f"a red cup {index}" for index in range(1500)]
    request_count = MAX_EXPENSIVE_REQUESTS + 1
    with ThreadPoolExecutor(request_count) as executor:
        try:
            futures = [
                executor.submit(post_form, client, "detect", names=names) for _ in range(request_count)
            ]
            (refused,), pending = wait(futures, TIMEOUT_SECONDS, FIRST_COMPLETED)
            assert refused.result().status_code == 503 and refused.result().headers["Retry-After"]
            assert post_form(client, "ground", caption=CAPTION).status_code == 200
            assert not any(future.done() for future in pending)
        finally:
            blocked_detect.release.set()
    assert [future.result().json()["detail"] for future in pending] == ["Released."] * MAX_EXPENSIVE_REQUESTS


def test_full_queue_returns_503_and_blocks_no_other_route(client, blocked_detect):
    capacity = get_concurrency_limit("inference") + http_api.MAX_QUEUE_SIZE
    with ThreadPoolExecutor(capacity + 1) as executor:
        try:
            futures = [executor.submit(post_form, client, "detect", names="cup") for _ in range(capacity + 1)]
            (refused,), pending = wait(futures, TIMEOUT_SECONDS, FIRST_COMPLETED)
            assert refused.result().status_code == 503 and "queue is full" in refused.result().text
            assert client.get("/health").is_success and client.get("/").is_success
        finally:
            blocked_detect.release.set()
    assert [future.result().json()["detail"] for future in pending] == ["Released."] * capacity


def test_waiting_request_is_dropped_when_client_disconnects(app, client, blocked_detect, caplog):
    request = client.build_request("POST", "/", files={"image": IMAGE_BYTES}, data={"names": "spoon"})
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(post_form, client, "detect", names="cup")
            assert blocked_detect.started.wait(TIMEOUT_SECONDS)
            with socket.create_connection(("127.0.0.1", app.server_port), TIMEOUT_SECONDS) as connection:
                connection.sendall(
                    f"POST /v1/detect HTTP/1.1\r\n{header_lines}\r\n".encode() + request.read()
                )
                wait_until(lambda: len(list(get_upload_directory().glob("*/image"))) == 2)
                connection.shutdown(socket.SHUT_WR)
                assert connection.recv(1) == b""
            assert client.get("/health").is_success  # The event loop has now processed the disconnect.
        finally:
            blocked_detect.release.set()
    assert " 499 " in wait_for_log_line(caplog, "names='spoon'")
    assert blocked_detect.calls == [["cup"]] and not list_uploads()


def test_health_lists_loaded_models(client):
    assert client.get("/health").json() == {"models": [*SHIPPED_MODELS, "lspn-2", "extra"]}
    assert client.head("/health").status_code == 200


def test_health_returns_503_while_loading_and_after_failure(monkeypatch, tmp_path):
    release = threading.Event()

    def wait_and_fail(*_):
        release.wait(TIMEOUT_SECONDS)
        raise GroundingError("The backbone is missing.")

    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr(ModelRegistry, "load_model", wait_and_fail)
    client = TestClient(http_api.HttpApi(InferenceEngine(device="cpu"), MAX_BODY_BYTES))
    loading_response = client.get("/health")
    release.set()
    assert loading_response.status_code == 503 and "loading" in loading_response.text
    assert post_form(client, "ground", caption=CAPTION).status_code == 503
    failed_response = client.get("/health")
    assert failed_response.status_code == 503 and "failed to load" in failed_response.text


def test_schema_has_only_the_http_api(client):
    schema = client.get("/openapi.json").json()
    methods = {path: list(operations) for path, operations in schema["paths"].items()}
    assert methods == {"/v1/ground": ["post"], "/v1/detect": ["post"], "/health": ["get"]}
    assert list(schema["paths"]["/v1/ground"]["post"]["requestBody"]["content"]) == ["multipart/form-data"]
    assert schema["components"]["schemas"]["GroundForm"]["required"] == ["image", "caption"]
    gradio_paths = client.get("/gradio_api/openapi.json").json()["paths"]
    assert any(path.endswith("/ground") for path in gradio_paths) and gradio_paths.keys().isdisjoint(methods)


@pytest.mark.parametrize("prefix", ["", "grounding"], ids=["proxy strips prefix", "proxy keeps prefix"])
def test_routes_work_under_root_path(app, client, monkeypatch, prefix):
    monkeypatch.setattr(app.app, "root_path", "/grounding")
    with httpx.Client(base_url=app.local_url + prefix, timeout=TIMEOUT_SECONDS) as proxy_client:
        assert proxy_client.get("/health").json()["models"]
        assert post_form(proxy_client, "ground", caption=CAPTION).json()["caption"] == CAPTION
        assert proxy_client.get("/openapi.json").json()["servers"] == [{"url": "/grounding"}]


def test_access_log_escapes_and_truncates_client_text(client, caplog):
    caption = "a café's %s {cup}\r\nGET \x1b[2J\u2028\u202e"
    assert post_form(client, "ground", caption=caption).status_code == 200
    line = wait_for_log_line(caplog, "café")
    assert line.startswith("POST '/v1/ground' 200 ") and line.endswith(f"caption={caption!r}")
    assert line.isprintable()
    client.get("/v1/first%1Bsecond")
    assert wait_for_log_line(caplog, "second").startswith("GET '/v1/first\\x1bsecond' 404 ")
    post_form(client, "ground", caption="z" * 5000)
    line = wait_for_log_line(caplog, "zzz")
    assert f"caption='{'z' * access_log.MAX_VALUE_CHARS}'... error='The caption has 5,000" in line


def test_access_log_reaches_stderr_once_without_configuration(monkeypatch, capsys):
    monkeypatch.setattr(access_log.logger, "propagate", False)
    monkeypatch.setattr(access_log.logger, "handlers", [])
    access_log.enable_access_log()
    access_log.enable_access_log()
    access_log.logger.info("GET '/health' 200")
    assert capsys.readouterr().err.count("GET '/health' 200") == 1
