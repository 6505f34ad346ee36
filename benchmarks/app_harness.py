"""Shared by the app's benchmarks: a server on loopback, a client for the page's endpoints, and images."""

import argparse
import io
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

from grounding.storage.catalog import DEFAULT_MODEL
from grounding.storage.resources import ASSETS

CAPTIONS = [
    "A woman in an orange suit holds a helmet",
    "A man in a dark coat looks through a camera",
    "Two dogs chase a ball on the grass",
    "A child with a red hat sits near a table",
]
BOX = (200, 20, 500, 200)
"""Inside any image from `make_unique_image` whose aspect ratio is at most 4."""


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process

    def get_rss_megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    def get_peak_rss_megabytes(self) -> float:
        """Return the kernel's high-water mark on Linux, and the current size elsewhere."""
        with suppress(OSError):
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
        return self.get_rss_megabytes()


class PageClient:
    """Sends what the page sends. `gradio_client` cannot, since the page's endpoints are private."""

    def __init__(self, http: httpx.Client) -> None:
        self._http, self._session = http, {"session_hash": uuid.uuid4().hex}
        self._endpoints = {item["api_name"]: item["id"] for item in http.get("config").json()["dependencies"]}

    def upload_image(self, content: bytes) -> str:
        (path,) = self._http.post("gradio_api/upload", files={"files": ("a.jpg", content)}).json()
        return path

    def call_endpoint(self, endpoint: str, **message: object) -> dict[str, Any]:
        body = {"fn_index": self._endpoints[endpoint], "data": [message], **self._session}
        self._http.post("gradio_api/queue/join", json=body).raise_for_status()
        stream = self._http.get("gradio_api/queue/data", params=self._session).text
        events = [json.loads(line.removeprefix("data:")) for line in stream.split("\n") if line]
        return next(event for event in events if event["msg"] == "process_completed")["output"]["data"][0]

    def teach_word(self, name: str, image_paths: Sequence[str]) -> list[dict[str, Any]]:
        """Teach `name` from `BOX` in each upload, and return the `words` of a prompt."""
        examples = [{"photo": path, "boxes": [BOX]} for path in image_paths]
        reply = self.call_endpoint(
            "teach", model=DEFAULT_MODEL, lessons=[{"name": name, "examples": examples}]
        )
        assert "words" in reply, reply
        return reply["words"]


def parse_arguments(description: str | None, **integer_defaults: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--photos", dest="image_directory", type=Path, default=ASSETS, help="a directory of JPEG files"
    )
    for name, default in integer_defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    return parser.parse_args()


@contextmanager
def run_server() -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/"
    with tempfile.TemporaryDirectory() as upload_directory:
        environment = {
            "GRADIO_SERVER_NAME": "127.0.0.1",
            "GRADIO_SERVER_PORT": str(port),
            "GRADIO_TEMP_DIR": upload_directory,
        }
        app_path = Path(__file__).parents[1] / "app.py"
        process = psutil.Popen(
            [sys.executable, app_path], env=os.environ | environment, stdout=subprocess.DEVNULL
        )
        try:
            while not _is_listening(url):
                if process.poll() is not None:
                    sys.exit("The app did not start.")
                time.sleep(0.3)
            yield Server(url, process)
        finally:
            process.terminate()
            process.wait()


def _is_listening(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url).is_success
    return False


def make_unique_image(
    image_directory: Path, index: int, min_width: int = 800
) -> tuple[bytes, tuple[int, int]]:
    """Return a JPEG file and its size: a crop of one of the images, seeded by `index`."""
    paths, rng = sorted(image_directory.glob("*.jpg")), random.Random(index)
    image = Image.open(paths[index % len(paths)]).convert("RGB")
    margins = [rng.uniform(0, 0.15) * side for side in image.size * 2]
    box = (margins[0], margins[1], image.width - margins[2], image.height - margins[3])
    width = min_width + index % 600
    image = image.resize((width, round(width * image.height / image.width)), box=box)
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue(), image.size
