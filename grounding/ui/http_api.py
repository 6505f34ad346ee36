"""The HTTP API: `POST /v1/ground`, `POST /v1/detect` and `GET /health`, with the page's scheduler."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import anyio
from fastapi import Depends, FastAPI, File, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import Match, Mount
from starlette.types import Receive, Scope, Send

from grounding import __version__
from grounding.errors import GroundingError
from grounding.grounder import Request as GroundingRequest
from grounding.language.class_names import MAX_NAMES, check_names
from grounding.language.validation import check_caption
from grounding.preprocessing.image import LazyImage
from grounding.storage.catalog import DEFAULT_MODEL
from grounding.ui import cost
from grounding.ui.access_log import AccessLogMiddleware, add_log_fields
from grounding.ui.engine import InferenceEngine, ModelRun
from grounding.ui.http_schemas import DetectForm, ErrorBody, GroundForm, HealthBody, InferenceForm, ResultBody
from grounding.ui.page import MAX_QUEUE_SIZE
from grounding.ui.scheduler import get_concurrency_limit
from grounding.ui.text_input import split_class_names
from grounding.ui.uploads import MAX_UPLOAD_BYTES, get_upload_directory, read_upload

RETRY_AFTER_SECONDS = 5
CLIENT_CLOSED_REQUEST = 499
"""nginx's status code for a request whose client disconnected. It only appears in the log."""

_FORM_MEDIA_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")
_ERROR_DESCRIPTIONS = {
    400: "The multipart body is malformed, or has too many parts.",
    413: "The image or the body is too large.",
    415: "The body is not a form.",
    422: "A field is missing, unknown or invalid.",
    503: "The server is busy, or a model is not loaded.",
}
_NAME_LIST = TypeAdapter(list[str])

type _Predict = Callable[[LazyImage], list[ModelRun]]


class HttpApi:
    """An ASGI app. It has its own router, so that its schema and error handlers exclude Gradio's routes."""

    def __init__(self, engine: InferenceEngine, max_text_bytes: int) -> None:
        """A request's body may have `max_text_bytes` in addition to its image."""
        self._max_body_bytes = MAX_UPLOAD_BYTES + max_text_bytes
        self._app = FastAPI(
            title="Grounding",
            version=__version__,
            docs_url=None,  # Swagger UI and ReDoc load their scripts from another host.
            redoc_url=None,
            redirect_slashes=False,  # The redirect would omit a proxy's prefix.
            generate_unique_id_function=lambda route: route.name,
            max_body_size=self._max_body_bytes,
            form_limits={
                "max_files": 1,
                "max_fields": MAX_NAMES + len(DetectForm.model_fields),
                "max_part_size": max_text_bytes,
            },
            exception_handlers={
                HTTPException: _handle_http_error,
                RequestValidationError: _handle_validation_error,
                GroundingError: _handle_input_error,
                Exception: _handle_unexpected_error,
            },
        )
        _add_routes(self._app, engine, max_text_bytes)
        self._routes = [*self._app.routes, Mount("/v1", self._app)]
        self._handler = AccessLogMiddleware(self._check_content_length)

    def matches_path(self, scope: Scope) -> bool:
        """Return whether the path, relative to `root_path`, is one of the routes or is under `/v1`."""
        return scope["type"] == "http" and any(
            route.matches(scope)[0] is not Match.NONE for route in self._routes
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handler(scope, receive, send)

    async def _check_content_length(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`max_body_size` also refuses this request, but in plain text and without naming the limit."""
        request = Request(scope)
        if int(request.headers.get("Content-Length", 0)) > self._max_body_bytes:
            await _make_error_response(request, 413, _format_size_limit())(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _add_routes(app: FastAPI, engine: InferenceEngine, max_text_bytes: int) -> None:
    queue = _InferenceQueue(engine)
    error_responses: dict[int | str, dict[str, Any]] = {
        status_code: {"model": ErrorBody, "description": description}
        for status_code, description in _ERROR_DESCRIPTIONS.items()
    }
    route_options: dict[str, Any] = {
        "response_model": ResultBody,
        "responses": error_responses,
        "dependencies": [Depends(_check_form_request)],
    }

    @app.post("/v1/ground", **route_options)
    async def ground(request: Request, form: Annotated[GroundForm, File()]) -> JSONResponse:
        """Find each phrase of the caption in the image."""
        add_log_fields(request, model=form.model, caption=form.caption)
        caption = check_caption(form.caption)
        return await queue.run_request(
            request,
            form,
            cost.estimate_captions_seconds([caption]),
            lambda image: engine.ground([form.model], [GroundingRequest(image, caption)], form.closer),
        )

    @app.post("/v1/detect", **route_options)
    async def detect(request: Request, form: Annotated[DetectForm, File()]) -> JSONResponse:
        """Find every instance of each class name in the image."""
        add_log_fields(request, model=form.model, names=",".join(form.names))
        if sum(map(len, form.names)) > max_text_bytes:
            raise HTTPException(413, f"The names are larger than the limit of {max_text_bytes:,} bytes.")
        class_names = _parse_class_names(form.names)
        return await queue.run_request(
            request,
            form,
            cost.estimate_class_names_seconds(class_names),
            lambda image: engine.detect([form.model], image, class_names, form.closer),
        )

    @app.head("/health", include_in_schema=False)
    @app.get("/health", responses={503: error_responses[503]})
    async def get_health() -> HealthBody:
        """Report whether the models are loaded. It waits in no queue."""
        if engine.is_loading:
            raise HTTPException(503, "The models are loading.")
        if DEFAULT_MODEL not in engine.loaded_models:
            raise HTTPException(503, f"The model '{DEFAULT_MODEL}' failed to load.")
        return HealthBody(models=engine.loaded_models)


class _InferenceQueue:
    """Admits requests to the scheduler with the limits of Gradio's queue. It runs on the event loop."""

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine
        # With AnyIO's default limiter, waiting requests would occupy the threads that serve the page.
        self._limiter = anyio.CapacityLimiter(get_concurrency_limit("inference"))
        self._pending_count = 0

    async def run_request(
        self, request: Request, form: InferenceForm, text_seconds: float, predict: _Predict
    ) -> JSONResponse:
        """Return the result of `predict` for the form's image. `text_seconds` is the cost of its text."""
        if form.model not in self._engine.titles:
            raise GroundingError(f"model: expected one of {', '.join(self._engine.titles)}.")
        if (form.image.size or 0) > MAX_UPLOAD_BYTES:
            raise HTTPException(413, _format_size_limit())
        if self._pending_count >= self._limiter.total_tokens + MAX_QUEUE_SIZE:
            raise HTTPException(503, "The queue is full: try again later.")
        self._pending_count += 1
        # The body has been read, so the only message left is `http.disconnect`.
        disconnect = asyncio.ensure_future(request.receive())
        try:
            return await anyio.to_thread.run_sync(
                self._schedule_prediction, form, text_seconds, predict, disconnect.done, limiter=self._limiter
            )
        finally:
            disconnect.cancel()
            self._pending_count -= 1

    def _schedule_prediction(
        self, form: InferenceForm, text_seconds: float, predict: _Predict, is_disconnected: Callable[[], bool]
    ) -> JSONResponse:
        def compute_response(image_path: str) -> JSONResponse:
            self._engine.prepare_models([form.model])
            if is_disconnected():
                raise HTTPException(CLIENT_CLOSED_REQUEST, "The client disconnected.")
            with _convert_to_http_error(422):
                (run,) = predict(read_upload(image_path))
            result = run.result if form.threshold is None else run.result.with_threshold(form.threshold)
            return JSONResponse(result.to_dict())

        # Outside `predict`, a `GroundingError` means that the scheduler is busy or that loading failed.
        with _save_temporary_upload(form.image) as image_path, _convert_to_http_error(503):
            seconds = text_seconds + cost.estimate_encoding_seconds(image_path, form.closer)
            return self._engine.scheduler.run_request(
                "inference", seconds, lambda: compute_response(image_path)
            )


@contextmanager
def _save_temporary_upload(upload: UploadFile) -> Iterator[str]:
    """Yield the path of a copy in the upload directory, which `cost` and `read_upload` require."""
    upload_directory = get_upload_directory()
    upload_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=upload_directory) as directory:
        path = Path(directory, "image")
        with path.open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        yield str(path)


def _parse_class_names(field_values: Sequence[str]) -> list[str]:
    """A JSON array has one item for each name. Other text has the syntax of the page's text field."""
    text = "\n".join(field_values).removeprefix("\ufeff")  # A field from a text file may start with a BOM.
    if not text.lstrip().startswith("["):
        return split_class_names(text)
    try:
        return check_names(_NAME_LIST.validate_json(text))
    except ValidationError as error:
        raise GroundingError(
            "names: a value that starts with '[' must be a JSON array of strings."
        ) from error


async def _check_form_request(request: Request) -> None:
    """Refuse parameters outside the form, which FastAPI would ignore."""
    content_type = request.headers.get("Content-Type")
    if content_type and not content_type.lower().startswith(_FORM_MEDIA_TYPES):
        raise HTTPException(415, "The body must be multipart/form-data (in curl: -F).")
    if request.query_params:
        raise HTTPException(422, "Parameters must be form fields, not part of the query string.")


def _format_size_limit() -> str:
    return f"The upload is larger than the limit of {MAX_UPLOAD_BYTES // 2**20} MiB."


@contextmanager
def _convert_to_http_error(status_code: int) -> Iterator[None]:
    try:
        yield
    except GroundingError as error:
        raise HTTPException(status_code, str(error)) from error


def _make_error_response(
    request: Request, status_code: int, detail: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    add_log_fields(request, error=detail)
    response = JSONResponse({"detail": detail}, status_code, headers)
    if status_code == 503:
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    return response


async def _handle_http_error(request: Request, error: HTTPException) -> JSONResponse:
    return _make_error_response(request, error.status_code, error.detail, error.headers)


async def _handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
    first_error = error.errors()[0]
    field_path = ".".join(map(str, first_error["loc"][1:] or first_error["loc"]))  # It starts with "body".
    message = first_error["msg"].removeprefix("Value error, ")
    return _make_error_response(request, 422, f"{field_path}: {message}.")


async def _handle_input_error(request: Request, error: GroundingError) -> JSONResponse:
    return _make_error_response(request, 422, str(error))


async def _handle_unexpected_error(request: Request, _error: Exception) -> JSONResponse:
    """The exception's message may contain local paths. The server logs its traceback."""
    return _make_error_response(request, 500, "The server failed to process the request.")
