"""Times each figure and export of a `Result`, on small and large inputs. Run it on an idle machine.

    python benchmarks/views.py [--repeats 3] [--cpu-time]

A figure's time includes rendering it to HTML, as the app and a notebook do. The image preview and the
backbone's attention are cached across figures, so each has a separate row. `speed.py` times masks.
"""

import io
import json
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import typer
from PIL import Image

from grounding import Grounder, GroundingError, Result
from grounding.backbones.cache import get_embedding_cache
from grounding.language.lexicon import common_nouns
from grounding.storage.resources import ASSETS

IMAGE_PATH = ASSETS / "astronaut.jpg"
SHORT_CAPTION = "A woman in an orange suit next to a flag"
LONG_CAPTION = (
    "A woman with brown hair and a smile wears an orange suit with a collar, a zipper, a badge and a patch."
    " A helmet with a visor lies on a table near a shuttle with a wing and an engine. A flag with stars and"
    " stripes hangs on a pole by a wall, behind a chair."
)

View = Callable[[Result, Result], object]
"""Takes G³raphGround's result and LSPN's."""

VIEWS: dict[str, View] = {
    "The preview, once": lambda result, _: result.image.make_preview(1024),
    "`to_dict`, as JSON": lambda result, _: json.dumps(result.to_dict()),
    "`to_coco`, as JSON": lambda result, _: json.dumps(result.to_coco()),
    "`crops`, each phrase's best": lambda result, _: [crops[0] for crops in result.crops()[:128] if crops],
    "`annotate`": lambda result, _: result.annotate(),
    "`heatmap`": lambda result, _: result.heatmap(),
    "`plot`": lambda result, _: result.plot().to_html(),
    "`plot_graph`": lambda result, _: result.plot_graph().to_html(),
    "`plot_scores`": lambda result, _: result.plot_scores().to_html(),
    "`plot_heatmap`": lambda result, _: result.plot_heatmap().to_html(),
    "`plot_steps`": lambda result, _: result.plot_steps().to_html(),
    "`plot_attention`": lambda result, _: result.plot_attention().to_html(),
    "`plot_propagation`": lambda _, lspn_result: lspn_result.plot_propagation().to_html(),
    "`plot_place`": lambda result, _: result.plot_place(result.width / 2, result.height / 2).to_html(),
    "`plot_changes`": lambda result, lspn_result: result.plot_changes(lspn_result).to_html(),
    "`plot`, as SVG": lambda result, _: result.plot().to_svg(),
    "`plot`, as PNG": lambda result, _: result.plot().to_png(),
    "`plot`, as PDF": lambda result, _: result.plot().to_pdf(),
}


def create_large_jpeg() -> bytes:
    """Return the image at 12 megapixels, with noise that brings the file to about 3 MB, as from a phone."""
    pixels = np.array(Image.open(IMAGE_PATH).resize((4000, 3000)), np.int16)
    pixels += np.random.default_rng(0).integers(-5, 6, (3000, 4000, 1), np.int16)
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def compute_results(grounder: Grounder, large_jpeg: bytes) -> dict[str, Result]:
    """Return a result for each column of the table, by heading."""
    long_result = grounder.ground(IMAGE_PATH, LONG_CAPTION)
    detections = grounder.detect(IMAGE_PATH, common_nouns()[:1500])
    all_detections = detections.with_threshold(0)
    box_count = sum(len(phrase.boxes) for phrase in all_detections.phrases)
    return {
        "Small": grounder.ground(IMAGE_PATH, SHORT_CAPTION),
        "12 megapixels": grounder.ground(large_jpeg, SHORT_CAPTION),
        f"{len(long_result.phrases)} phrases": long_result,
        f"{len(detections.phrases):,} names": detections,
        f"The same, with {box_count:,} boxes": all_detections,
    }


def main(repeats: int = 3, cpu_time: bool = False) -> None:
    clock, large_jpeg = time.process_time if cpu_time else time.perf_counter, create_large_jpeg()
    g3raphground, lspn = Grounder.load("g3raphground", "cpu"), Grounder.load("lspn", "cpu")
    results = compute_results(g3raphground, large_jpeg)
    result_pairs = list(zip(results.values(), compute_results(lspn, large_jpeg).values(), strict=True))

    def measure_milliseconds(view: View, pair: tuple[Result, Result]) -> float:
        start = clock()
        view(*pair)
        return 1000 * (clock() - start)

    def compute_uncached_attention(result: Result, _: Result) -> None:
        get_embedding_cache(g3raphground.backbone).clear()
        result.attention_provider()

    print(f"| Median ms | {' | '.join(results)} |\n{'|---' * (1 + len(results))}|")
    for title, view in {"The attention, once": compute_uncached_attention, **VIEWS}.items():
        view(*result_pairs[0])  # Warm up imports and fonts.
        entries = []
        for pair in result_pairs:
            pair[0].attention_provider()
            try:
                entries.append(f"{median(measure_milliseconds(view, pair) for _ in range(repeats)):,.0f}")
            except GroundingError:  # Class names bypass the graph network, and so lack its figures.
                entries.append("")
        print(f"| {title} | {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
