"""The app's memory over many unique images, and then with a full annotation set of large images.

Each image has a new client, which uses both models and a view. Every fifth client first teaches a word.
"""

import httpx
from app_harness import BOX, CAPTIONS, PageClient, Server, make_unique_image, parse_arguments, run_server

from grounding.storage.catalog import DEFAULT_MODEL, SHIPPED_MODELS
from grounding.ui.schemas import MAX_ANNOTATION_SET_BYTES, MAX_IMAGE_COUNT


def simulate_user(client: PageClient, image_paths: list[str], index: int) -> None:
    caption = f"{CAPTIONS[index % len(CAPTIONS)]} and a wumple, number {index}"
    words = [] if index % 5 else client.teach_word("wumple", image_paths[-5:])
    prompt = {"photo": image_paths[-1], "text": caption, "words": words}
    run = client.call_endpoint("answer", question=prompt, models=list(SHIPPED_MODELS))["runs"][index % 2]
    request = {"model": run["model"], "threshold": run["threshold"], "view": run["views"][index % 3]}
    assert "gv-figure" in client.call_endpoint("figure", question=prompt, **request)["html"]


def teach_and_download(client: PageClient, image_paths: list[str]) -> None:
    words = client.teach_word("wumple", image_paths)
    labels = [{"caption": "wumple", "start": 0, "end": 6, "listed": True, "boxes": [BOX]}]
    images = [{"photo": path, "name": "a.jpg", "labels": labels} for path in image_paths]
    assert client.call_endpoint("data_set", photos=images)["base64"]
    assert client.call_endpoint("model", model=DEFAULT_MODEL, words=words)["base64"]


def format_memory(server: Server) -> str:
    return (
        f"{server.get_rss_megabytes():.0f} MB; at the peak so far, {server.get_peak_rss_megabytes():.0f} MB"
    )


def main() -> None:
    arguments = parse_arguments(__doc__, images=500, tray=MAX_IMAGE_COUNT)
    with run_server() as server, httpx.Client(base_url=server.url, timeout=1800) as http:
        image_paths = []
        for index in range(1, arguments.images + 1):
            client = PageClient(http)
            image_paths.append(client.upload_image(make_unique_image(arguments.image_directory, index)[0]))
            simulate_user(client, image_paths, index)
            if index % max(1, arguments.images // 10) == 0:
                print(f"{index:5} images: {format_memory(server)}", flush=True)
        if arguments.tray:
            client = PageClient(http)
            image_paths = []
            for index in range(arguments.tray):
                content, _ = make_unique_image(arguments.image_directory, index, min_width=4000)
                padded_content = content.ljust(MAX_ANNOTATION_SET_BYTES // MAX_IMAGE_COUNT)
                image_paths.append(client.upload_image(padded_content))
            teach_and_download(client, image_paths)
            print(f"After teaching and downloading {arguments.tray} images: {format_memory(server)}")


if __name__ == "__main__":
    main()
