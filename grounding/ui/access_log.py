"""The HTTP API's access log: one line for each request."""

import logging
import time

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_VALUE_CHARS = 200

logger = logging.getLogger(__name__)

_FIELDS_KEY = "grounding.access_log_fields"


def enable_access_log() -> None:
    """Log to stderr, unless the program has configured a handler that receives the records."""
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger.addHandler(handler)


def add_log_fields(request: Request, **fields: str) -> None:
    """Append `fields` to the log line of `request`."""
    request.scope[_FIELDS_KEY].update(fields)


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = Request(scope).client
        fields = scope[_FIELDS_KEY] = {"client": client.host if client else ""}
        status_code, start_time = 500, time.perf_counter()

        async def send_message(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_message)
        finally:
            logger.info(
                "%s %s %d %.0f ms %s",
                scope["method"],
                _quote_value(scope["path"]),
                status_code,
                1000 * (time.perf_counter() - start_time),
                " ".join(f"{name}={_quote_value(value)}" for name, value in fields.items()),
            )


def _quote_value(value: str) -> str:
    """`repr` escapes quotes, newlines, terminal control codes and bidirectional overrides."""
    return repr(value[:MAX_VALUE_CHARS]) + ("..." if len(value) > MAX_VALUE_CHARS else "")
