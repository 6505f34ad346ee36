"""Inputs for the app's tests, and a client for the page's private endpoints."""

import json
import time
import uuid

import httpx

from grounding.storage.resources import ASSETS

IMAGE_PATH = (ASSETS / "coffee.jpg").resolve()
CAPTION = "A cup and a spoon on a saucer"
SPOON_BOX = (325, 65, 425, 330)
TIMEOUT_SECONDS = 300


def make_prompt(text=CAPTION, image_path=IMAGE_PATH, **fields):
    """Return a `Prompt` as the page sends it."""
    return {"photo": str(image_path), "text": text, **fields}


def upload_bytes(url, content):
    """Return the upload's path on the server."""
    with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS) as client:
        return client.post("/gradio_api/upload", files={"files": content}).json()[0]


def stream_events(url, endpoint, message, headers=None):
    """Call `endpoint` as the page's script does, and yield the queue's events."""
    with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, headers=headers) as client:
        dependencies = client.get("/config").json()["dependencies"]
        index = next(item["id"] for item in dependencies if item["api_name"] == endpoint)
        session = {"session_hash": uuid.uuid4().hex}
        body = {"fn_index": index, "data": [message], **session}
        client.post("/gradio_api/queue/join", json=body).raise_for_status()
        with client.stream("GET", "/gradio_api/queue/data", params=session) as response:
            yield from (json.loads(line.removeprefix("data:")) for line in response.iter_lines() if line)


def read_reply(events):
    """Return the endpoint's reply, with the text of the `log` events under "logs"."""
    events = list(events)
    (completed,) = (event for event in events if event["msg"] == "process_completed")
    assert completed["success"], completed
    return completed["output"]["data"][0] | {"logs": [event["log"] for event in events if "log" in event]}


def wait_until(condition):
    """Return the first truthy value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value
