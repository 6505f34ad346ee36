"""The HTTP server, with settings and a request filter that make it safe in public."""

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import gradio as gr
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from grounding.errors import GroundingError
from grounding.ui.access_log import enable_access_log
from grounding.ui.engine import InferenceEngine
from grounding.ui.http_api import HttpApi
from grounding.ui.page import build_app
from grounding.ui.scheduler import limit_malloc_arenas
from grounding.ui.uploads import (
    MAX_UPLOAD_BYTES,
    get_upload_directory,
    resolve_upload_path,
    run_upload_cleanup,
)
from grounding.visualization.figure import templates

MAX_BODY_BYTES = 2**20
"""The limit of a request's body. An upload may have this much in addition to its file."""

_API_PREFIX = "/gradio_api/"
# The routes that the page and API clients use. Of Gradio's others, `deep_link` and `process_recording` write
# files, and `file=` serves uploads and fetches URLs. A route that a later Gradio adds stays blocked.
_GET_ROUTES = re.compile(
    r"(info|openapi\.json|app_id|startup-events|queue/data|queue/status)/?|(heartbeat|call)/.+"
)
_EVENT_ROUTES = re.compile(r"(queue/join|cancel|reset)/?|call/.+")


def launch(
    models: Sequence[str] = (), device: str = "auto", host: str | None = None, port: int | None = None
) -> None:
    """Serve until interrupted.

    `models` are checkpoint directories or Hub ids to offer after the shipped models, as are those in the
    comma-separated GROUNDING_MODELS. `host` and `port` default to GRADIO_SERVER_NAME and GRADIO_SERVER_PORT,
    and then to loopback and the first free port from 7860.
    """
    limit_malloc_arenas()
    start(models, device, host, port).block_thread()


def start(
    models: Sequence[str] = (), device: str = "auto", host: str | None = None, port: int | None = None
) -> gr.Blocks:
    """Like `launch`, but return once the server listens. The app has `local_url` and `close()`."""
    environment_models = [name.strip() for name in os.environ.get("GROUNDING_MODELS", "").split(",")]
    # Even with monitoring off, Gradio would summarize its last 10,000 events after every event.
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", str(sys.maxsize))
    os.environ["GRADIO_TEMP_DIR"] = str(get_upload_directory())
    enable_access_log()
    engine = InferenceEngine([*models, *filter(None, environment_models)], device)
    app = build_app(engine)
    request_filter = Middleware(RequestFilter, HttpApi(engine, MAX_BODY_BYTES))
    theme = gr.themes.Default(
        primary_hue="blue", neutral_hue="slate", font=["system-ui", "sans-serif"], font_mono=["monospace"]
    ).set(body_text_color_subdued="*neutral_500")
    try:
        app.launch(
            server_name=host,
            server_port=port,
            prevent_thread_lock=True,
            theme=theme,
            css=templates.get_template("figure.css").render(),
            app_kwargs={"middleware": [request_filter], "lifespan": run_upload_cleanup},
            max_file_size=MAX_UPLOAD_BYTES,
            state_session_capacity=8,  # Gradio keeps a copy of each session's outputs, which nothing reads.
            footer_links=["api"],
            enable_monitoring=False,
            run_history=False,
            ssr_mode=False,
            num_workers=0,  # Workers would accept uploads on other ports, bypassing `RequestFilter`.
        )
    except OSError as error:
        raise GroundingError("The app cannot listen at that host and port: choose others.") from error
    return app


class RequestFilter:
    """ASGI middleware that blocks the routes that the app does not need, and limits the others' bodies.

    It forwards the routes of `http_api`, which applies its own limits.
    """

    def __init__(self, app: ASGIApp, http_api: HttpApi) -> None:
        self._app = app
        self._http_api = http_api
        self._get_handler = RequestBodyLimitMiddleware(_disable_stream_buffering(app), MAX_BODY_BYTES)
        self._event_handler = RequestBodyLimitMiddleware(self._forward_sanitized_event, MAX_BODY_BYTES)
        self._upload_handler = RequestBodyLimitMiddleware(app, MAX_UPLOAD_BYTES + MAX_BODY_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app if scope["type"] == "lifespan" else self._select_handler(scope)
        await handler(scope, receive, send)

    def _select_handler(self, scope: Scope) -> ASGIApp:
        if self._http_api.matches_path(scope):
            return self._http_api
        method = scope.get("method")
        _, api_prefix, route = scope["path"].partition(_API_PREFIX)  # A proxy's prefix may come first.
        if method in ("GET", "HEAD") and (not api_prefix or _GET_ROUTES.fullmatch(route)):
            return self._get_handler
        if method == "POST" and route == "upload":
            return self._upload_handler
        if method == "POST" and _EVENT_ROUTES.fullmatch(route):
            return self._event_handler
        return PlainTextResponse("Not Found", 404)

    async def _forward_sanitized_event(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Empty each file object that is not an upload, so that the handler refuses it.

        Gradio would download a URL that is sent as a file, in any input, before the handler runs.
        """
        try:
            event = json.loads(await Request(scope, receive).body(), object_hook=_drop_external_file)
            pending_messages = [{"type": "http.request", "body": json.dumps(event).encode()}]
        except (ValueError, RecursionError, ClientDisconnect):
            await PlainTextResponse("The request's body is not JSON.", 400)(scope, receive, send)
            return

        async def receive_sanitized() -> Message:
            return pending_messages.pop() if pending_messages else await receive()

        await self._app(scope, receive_sanitized, send)


def _drop_external_file(value: dict[str, Any]) -> dict[str, Any]:
    return {} if "path" in value and resolve_upload_path(value["path"]) is None else value


def _disable_stream_buffering(app: ASGIApp) -> ASGIApp:
    """Add `X-Accel-Buffering: no` to the event streams of `app`.

    By default nginx buffers a response, which delays the queue's log messages and heartbeats until the
    result is ready. The page aborts a request whose heartbeats do not arrive.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if headers.get("Content-Type", "").startswith("text/event-stream"):
                    headers["X-Accel-Buffering"] = "no"
            await send(message)

        await app(scope, receive, send_message)

    return handle_request
