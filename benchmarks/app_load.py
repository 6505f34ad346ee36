"""Load test: concurrent clients send valid and invalid requests, and each checks the reply that it gets."""

import math
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from app_harness import CAPTIONS, PageClient, make_unique_image, parse_arguments, run_server
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

from grounding.storage.catalog import SHIPPED_MODELS

_EXPECTED_ERRORS = {
    "not an image": "The image is not a readable",
    "truncated": "The image is damaged",
    "no caption": "The caption is empty",
    "long caption": "The caption has",
    "unknown model": "This server offers",
}
_REQUEST_KINDS = ["valid"] * 8 + ["teach"] + list(_EXPECTED_ERRORS)


def is_taught_word_isolated(url: str, content: bytes) -> bool:
    """All clients teach the same name. A word must change only the results of prompts that carry it."""
    with httpx.Client(base_url=url, timeout=1800) as http:
        page_client = PageClient(http)
        image_path = page_client.upload_image(content)

        def get_score(text: str, words: Sequence[object] = ()) -> float:
            prompt = {"photo": image_path, "text": text, "words": words}
            reply = page_client.call_endpoint("answer", question=prompt, models=["lspn"])
            return reply["runs"][0]["phrases"][0]["score"]

        untaught_score = get_score("a wumple")
        taught_score = get_score("a wumple", page_client.teach_word("wumple", [image_path]))
        # The capital letter makes it a new prompt, which is not cached.
        later_score = get_score("A wumple")
        return taught_score != untaught_score and math.isclose(later_score, untaught_score, abs_tol=1e-4)


def send_request(
    client: Client, image_directory: Path, output_directory: Path, index: int
) -> tuple[str, bool]:
    """Return the request's kind, and whether the reply was correct."""
    kind = _REQUEST_KINDS[index % len(_REQUEST_KINDS)]
    content, size = make_unique_image(image_directory, index)
    if kind == "teach":
        return kind, is_taught_word_isolated(client.src, content)
    content = {"not an image": b"%PDF-1.7", "truncated": content[:2000]}.get(kind, content)
    caption = f"{CAPTIONS[index % len(CAPTIONS)]}, number {index}"
    caption = {"no caption": " ", "long caption": caption * 200}.get(kind, caption)
    model = "other" if kind == "unknown model" else list(SHIPPED_MODELS)[index % 2]
    path = output_directory / f"{index}.jpg"
    path.write_bytes(content)
    try:
        reply = client.predict(handle_file(path), caption, model, api_name="/ground")
    except AppError as error:
        return kind, kind != "valid" and str(error).startswith(_EXPECTED_ERRORS[kind])
    actual = reply["caption"], reply["model"], reply["width"], reply["height"]
    return kind, kind == "valid" and actual == (caption, model, *size)


def main() -> None:
    arguments = parse_arguments(__doc__, clients=16, requests=500)
    with run_server() as server, tempfile.TemporaryDirectory() as output_directory:
        rss_samples: list[float] = []

        def run_client(first_index: int) -> list[tuple[str, bool]]:
            client, outcomes = Client(server.url, verbose=False), []
            for index in range(first_index, arguments.requests, arguments.clients):
                outcomes.append(
                    send_request(client, arguments.image_directory, Path(output_directory), index)
                )
                rss_samples.append(server.get_rss_megabytes())
            client.close()
            return outcomes

        start = time.perf_counter()
        with ThreadPoolExecutor(arguments.clients) as pool:
            counts = Counter(
                outcome for outcomes in pool.map(run_client, range(arguments.clients)) for outcome in outcomes
            )
        seconds = time.perf_counter() - start
        print(f"{arguments.requests} requests from {arguments.clients} clients in {seconds:.0f} s")
        for (kind, is_correct), count in sorted(counts.items()):
            print(f"{count:5} {kind}: {'correct' if is_correct else 'WRONG'}")
        rss_by_fifth = ", ".join(
            f"{rss_samples[len(rss_samples) * fifth // 5 - 1]:.0f}" for fifth in range(1, 6)
        )
        print(f"Memory after each fifth, MB: {rss_by_fifth}. Peak: {server.get_peak_rss_megabytes():.0f}.")
    sys.exit(0 if all(is_correct for _, is_correct in counts) else 1)


if __name__ == "__main__":
    main()
