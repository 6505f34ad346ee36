"""The Gradio app: the page, the private endpoints that its script calls, and the public API.

No Gradio component holds a value and no Gradio event changes one: `static/state.js` owns all the state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
from pydantic import ValidationError

from grounding.errors import GroundingError, format_validation_error
from grounding.grounder import Request
from grounding.language.class_names import check_names
from grounding.language.validation import check_caption
from grounding.storage.catalog import DEFAULT_MODEL
from grounding.ui import cost, schemas
from grounding.ui.engine import InferenceEngine
from grounding.ui.handlers import Handlers, Reply
from grounding.ui.rendering import render_page
from grounding.ui.scheduler import QueueName, Scheduler, get_concurrency_limit
from grounding.ui.uploads import CLEANUP_INTERVAL_SECONDS, RETENTION_SECONDS, UploadExpiredError, read_upload

MAX_QUEUE_SIZE = 64

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_SCRIPT_NAMES = (
    *("link", "needs", "state", "corrections", "words"),
    *("dom", "picture", "paint", "maps", "camera", "editor", "tray", "controls"),
)
"""Classic scripts, which are concatenated in this order."""
_MODULE_DIRECTORY = _STATIC_DIRECTORY / "modules"


def build_app(engine: InferenceEngine) -> gr.Blocks:
    script = "\n".join((_STATIC_DIRECTORY / f"{name}.js").read_text("utf-8") for name in _SCRIPT_NAMES)
    module_sources = {path.name: path.read_text("utf-8") for path in _MODULE_DIRECTORY.glob("*.js")}
    style = "\n".join(path.read_text("utf-8") for path in sorted(_STATIC_DIRECTORY.glob("*.css")))
    with gr.Blocks(
        title="Grounding",
        analytics_enabled=False,
        delete_cache=(CLEANUP_INTERVAL_SECONDS, RETENTION_SECONDS),
        fill_width=True,
    ) as app:
        gr.HTML(
            render_page(engine),
            # Gradio treats each quoted word of `js_on_load` as an event name. One such as "inputs" would put
            # the component itself into the config, which is copied for every client.
            js_on_load="import(props.loader_url).then((loader) => loader.startPage(element, props))",
            loader_url=f"data:text/javascript,{quote(module_sources.pop('loader.js'))}",
            module_sources=module_sources,
            script=f'"use strict";\n{script}',
            # Gradio rewrites the style sheets that it is given as such, and drops some of their rules.
            head=f"<style>{style}</style>",
            apply_default_css=False,
        )
        _add_page_endpoints(Handlers(engine), engine.scheduler)
        _add_api_endpoints(engine)
    return app.queue(max_size=MAX_QUEUE_SIZE, api_open=False)


def _add_page_endpoints(handlers: Handlers, scheduler: Scheduler) -> None:
    def add_endpoint[Body: schemas.Message](
        name: str, handler: Callable[[Body], Reply], schema: type[Body], queue: QueueName
    ) -> None:
        def handle_message(message: dict[str, Any]) -> dict[str, Any]:
            try:
                body = _parse_message(schema, message)
                seconds = cost.estimate_request_seconds(body, handlers.cache)
                return dict(scheduler.run_request(queue, seconds, lambda: handler(body)))
            except GroundingError as error:
                expired_paths = error.paths if isinstance(error, UploadExpiredError) else []
                return {"refusal": str(error), "gone": expired_paths}

        gr.api(
            handle_message,
            api_name=name,
            api_visibility="private",
            concurrency_id=queue,
            concurrency_limit=get_concurrency_limit(queue),
        )

    add_endpoint("loading", handlers.get_loading_status, schemas.Message, "loading")
    add_endpoint("preview", handlers.render_preview, schemas.ImageMessage, "rendering")
    add_endpoint("answer", handlers.render_answer, schemas.AnswerRequest, "inference")
    add_endpoint("teach", handlers.teach_words, schemas.TeachRequest, "inference")
    add_endpoint("figure", handlers.render_figure, schemas.FigureRequest, "rendering")
    add_endpoint("file", handlers.export_file, schemas.FileRequest, "rendering")
    add_endpoint("data_set", handlers.export_dataset, schemas.AnnotationSet, "archives")
    add_endpoint("open_data_set", handlers.open_dataset, schemas.DatasetUpload, "archives")
    add_endpoint("model", handlers.export_checkpoint, schemas.CheckpointRequest, "archives")
    add_endpoint("masks", handlers.render_masks, schemas.ResultRequest, "masks")
    add_endpoint("cut_outs", handlers.export_file, schemas.FileRequest, "masks")


def _parse_message[Body: schemas.Message](schema: type[Body], message: object) -> Body:
    try:
        return schema.model_validate(message)
    except ValidationError as error:
        raise GroundingError(f"The request is invalid: {format_validation_error(error)}.") from error


def _add_api_endpoints(engine: InferenceEngine) -> None:
    # Gradio requires a value for every parameter in a plain HTTP call, so a new one would break those calls.
    def ground(image: gr.FileData, caption: str, model: str = DEFAULT_MODEL) -> dict[str, Any]:
        """Find each phrase of the caption in the image. Boxes are [x1, y1, x2, y2] in pixels."""
        with _convert_to_gradio_error():
            path = _get_file_path(image)
            seconds = cost.estimate_encoding_seconds(path)
            seconds += cost.estimate_captions_seconds([check_caption(caption)])
            (run,) = engine.scheduler.run_request(
                "inference", seconds, lambda: engine.ground([model], [Request(read_upload(path), caption)])
            )
            return run.result.to_dict()

    def detect(
        image: gr.FileData, names: list[str], model: str = DEFAULT_MODEL, closer: bool = False
    ) -> dict[str, Any]:
        """Find every instance of each class name. `closer` also encodes tiles, for small objects."""
        with _convert_to_gradio_error():
            path = _get_file_path(image)
            seconds = cost.estimate_encoding_seconds(path, bool(closer))
            seconds += cost.estimate_class_names_seconds(check_names(names))
            (run,) = engine.scheduler.run_request(
                "inference", seconds, lambda: engine.detect([model], read_upload(path), names, bool(closer))
            )
            return run.result.to_dict()

    for endpoint in (ground, detect):
        gr.api(
            endpoint,
            api_name=endpoint.__name__,
            concurrency_id="inference",
            concurrency_limit=get_concurrency_limit("inference"),
        )


def _get_file_path(file_data: object) -> object:
    """Return the unvalidated `path` of Gradio's description of an upload."""
    if file_data is None:
        raise GroundingError("The request has no image.")
    return file_data.get("path") if isinstance(file_data, dict) else None


@contextmanager
def _convert_to_gradio_error() -> Iterator[None]:
    try:
        yield
    except GroundingError as error:
        raise gr.Error(str(error), print_exception=False) from None
