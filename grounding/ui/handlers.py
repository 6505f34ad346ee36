"""The handlers of the page's endpoints. Each reply depends only on its message."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grounding.errors import GroundingError
from grounding.few_shot.support_set import check_examples
from grounding.language.taught import check_word_name
from grounding.preprocessing.image import load_image
from grounding.result import Result
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.ui import downloads, rendering
from grounding.ui.corrections import apply_corrections
from grounding.ui.dataset_archive import build_dataset_archive, read_dataset_archive
from grounding.ui.engine import InferenceEngine
from grounding.ui.result_cache import ResultCache
from grounding.ui.schemas import (
    MAX_IMAGE_COUNT,
    AnnotationSet,
    AnswerRequest,
    CheckpointRequest,
    DatasetUpload,
    FigureRequest,
    FileRequest,
    ImageMessage,
    Message,
    ResultRequest,
    TeachRequest,
)
from grounding.ui.uploads import open_uploads, read_upload, read_upload_bytes
from grounding.visualization.figure import Figure
from grounding.visualization.svg import make_preview_url

Reply = Mapping[str, Any]

MAX_MASK_COUNT = 200
_UNCORRECTED_NOTE = "This shows the model's own answer, without the user's corrections."


class Handlers:
    """The page shows the message of a `GroundingError` that a handler raises."""

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine
        self.cache = ResultCache(engine)

    def get_loading_status(self, _: Message) -> Reply:
        """The status is empty once the models are loaded."""
        return {"sentence": next(self._engine.iter_loading_status(), "")}

    def render_preview(self, message: ImageMessage) -> Reply:
        image = read_upload(message.image_path)
        return {
            "key": image.content_hash,
            "url": make_preview_url(image),
            "thumbnail": rendering.make_thumbnail_url(image),
        }

    def render_answer(self, request: AnswerRequest) -> Reply:
        runs = self.cache.get_or_compute_runs(request.prompt, request.models)
        return rendering.render_answer(self._engine, request.prompt, runs)

    def render_figure(self, request: FigureRequest) -> Reply:
        return {"html": str(self._plot_figure(request).to_html())}

    def render_masks(self, request: ResultRequest) -> Reply:
        result = apply_corrections(self.cache.get_or_compute_result(request), request.corrections)
        _check_mask_count(result)
        return {"phrases": rendering.render_mask_overlays(result, str(self._engine.device))}

    def teach_words(self, request: TeachRequest) -> Reply:
        """Fit one word for each support set. The browser stores the words, and the server does not."""
        for support_set in request.support_sets:
            if not any(example.boxes for example in support_set.examples):
                raise GroundingError(f"Draw a box around “{support_set.name}” in at least one image.")
        images = open_uploads(
            example.image_path for support_set in request.support_sets for example in support_set.examples
        )
        if len(images) > MAX_IMAGE_COUNT:
            raise GroundingError(f"Teach from at most {MAX_IMAGE_COUNT} images, not {len(images)}.")
        support_sets = []
        for support_set in request.support_sets:
            examples = [(images[example.image_path], example.boxes) for example in support_set.examples]
            support_sets.append((check_word_name(support_set.name), check_examples(examples)))
        return {"words": [word.model_dump() for word in self._engine.teach(request.model, support_sets)]}

    def export_file(self, request: FileRequest) -> Reply:
        result = apply_corrections(self.cache.get_or_compute_result(request), request.corrections)
        match request.file_type:
            case "picture":
                suffix, content = ".jpg", downloads.encode_image(result.annotate())
            case "json":
                suffix, content = ".json", downloads.encode_json(result.to_dict())
            case "coco":
                suffix, content = "-coco.json", downloads.encode_coco(result, request.image_name)
            case "crops" | "cut-outs":
                cut_out = request.file_type == "cut-outs"
                if cut_out:
                    _check_mask_count(result)
                suffix = f"-{request.file_type}.zip"
                content = downloads.build_crops_archive(result, cut_out, str(self._engine.device))
            case "png" | "svg" | "pdf":
                figure = self._plot_figure(request)
                if request.corrections:
                    figure = replace(figure, description=f"{_UNCORRECTED_NOTE} {figure.description}")
                encode = {"png": figure.to_png, "pdf": figure.to_pdf, "svg": lambda: figure.to_svg().encode()}
                suffix, content = f"-{request.view}.{request.file_type}", encode[request.file_type]()
        return downloads.make_download(f"grounding{suffix}", content)

    def export_dataset(self, annotation_set: AnnotationSet) -> Reply:
        archive = build_dataset_archive(annotation_set)
        return downloads.make_download("grounding-data-set.zip", archive)

    def open_dataset(self, upload: DatasetUpload) -> Reply:
        """Return the argument of `importDataset` in `static/modules/serialization.js`."""
        annotation_set, contents = read_dataset_archive(read_upload_bytes(upload.archive_path))
        reply = annotation_set.model_dump(mode="json", by_alias=True)
        for item, content in zip(reply["photos"], contents, strict=True):
            image = load_image(content)
            item.update(
                id=image.content_hash,
                sourceId=item["id"],
                thumbnail=rendering.make_thumbnail_url(image),
                base64=base64.b64encode(content).decode(),
            )
        return reply

    def export_checkpoint(self, request: CheckpointRequest) -> Reply:
        """Only a shipped model can be downloaded, since the server's extra models may be private."""
        if request.model not in SHIPPED_MODELS:
            raise GroundingError(
                f"Only {' and '.join(SHIPPED_MODELS.values())} can be downloaded: choose one of them,"
                " or download the data set for `grounding teach`."
            )
        self._engine.prepare_models([request.model], request.words)
        archive = downloads.build_checkpoint_archive(self._engine.get_grounder(request.model, request.words))
        return downloads.make_download(f"{downloads.CHECKPOINT_DIRECTORY}.zip", archive)

    def _plot_figure(self, request: FigureRequest) -> Figure:
        result = self.cache.get_or_compute_result(request)
        map_arguments = request.phrase_index, request.show_patches, request.opacity
        match request.view:
            case "heatmap":
                return result.plot_heatmap(*map_arguments)
            case "steps":
                return result.plot_steps(*map_arguments)
            case "scores":
                return result.plot_scores(request.phrase_index)
            case "graph":
                return result.plot_graph(request.phrase_index)
            case "attention":
                return result.plot_attention(*map_arguments)
            case "propagation":
                return result.plot_propagation(*map_arguments)
            case "place":
                return result.plot_place(request.point[0] * result.width, request.point[1] * result.height)
            case "what_if":
                return result.plot_changes(self.cache.get_or_compute_what_if(request), request.phrase_index)


def _check_mask_count(result: Result) -> None:
    box_count = sum(len(phrase.boxes) for phrase in result.phrases)
    if box_count > MAX_MASK_COUNT:
        raise GroundingError(
            f"There are {box_count:,} boxes, and the mask limit is {MAX_MASK_COUNT}: raise the threshold."
        )
