"""Lets a service's file answer a request in place of its server, in requests and in httpx."""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from .hooks import after_import, around

READING_METHODS = ("GET", "HEAD", "OPTIONS")


class Request(NamedTuple):
    method: str
    url: str
    """Without its query."""
    headers: Any
    body: bytes
    """Empty if it is streamed."""


class Answer(NamedTuple):
    data: Any
    status: int = 200
    headers: dict[str, str] | None = None


BEFORE_SENDING: list[Callable[[Request], Answer | None]] = []
"""A request that one of these answers is never sent."""
AFTER_REFUSAL: list[Callable[[Request], Answer | None]] = []
"""These may replace a server's "not found", for something whose creation was held back."""
_NOT_FOUND = (401, 404)  # the Hub does not tell a missing repository from a private one


def _ask(rules: list[Callable[[Request], Answer | None]], sent: Any, body: Any) -> Answer | None:
    if isinstance(body, str):
        body = body.encode()
    url = str(sent.url).partition("?")[0]
    request = Request(sent.method, url, sent.headers, body if isinstance(body, bytes) else b"")
    return next(filter(None, (rule(request) for rule in rules)), None)


@after_import("requests")
def _intercept_requests(requests: Any) -> None:
    def send(original: Any, session: Any, request: Any, **named: Any) -> Any:
        answer = _ask(BEFORE_SENDING, request, request.body)
        if not answer:
            response = original(session, request, **named)
            if response.status_code in _NOT_FOUND:
                answer = _ask(AFTER_REFUSAL, request, request.body)
            if not answer:
                return response
        response = requests.Response()
        response.status_code, response.request, response.url = answer.status, request, request.url
        response.headers.update({"Content-Type": "application/json", **(answer.headers or {})})
        response.raw = io.BytesIO(json.dumps(answer.data).encode())
        return response

    around(requests.Session, "send", send)


@after_import("httpx", "httpx2")
def _intercept_httpx(httpx: Any) -> None:
    def answered(rules: Any, request: Any) -> Any:
        answer = _ask(rules, request, getattr(request, "_content", None))
        return answer and httpx.Response(
            answer.status, headers=answer.headers, json=answer.data, request=request
        )

    def send(original: Any, client: Any, request: Any, **named: Any) -> Any:
        response = answered(BEFORE_SENDING, request) or original(client, request, **named)
        if response.status_code in _NOT_FOUND and (instead := answered(AFTER_REFUSAL, request)):
            response.close()
            return instead
        return response

    async def send_later(original: Any, client: Any, request: Any, **named: Any) -> Any:
        return answered(BEFORE_SENDING, request) or await original(client, request, **named)

    around(httpx.Client, "send", send)
    around(httpx.AsyncClient, "send", send_later)
