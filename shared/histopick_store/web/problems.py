"""Every error as an RFC 9457 problem document or, for a browser, as a page."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from histopick.errors import HistopickError
from histopick.render.pages import render
from histopick.schemas.common import DETAIL_HEADER, describe_invalid
from histopick_store.logs import log


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, kind: str = "about:blank"
) -> Response:
    document = {"type": kind, "title": HTTPStatus(status).phrase, "status": status}
    # json.dumps escapes the lone surrogates that a bad request can bring into a message.
    body = json.dumps(document | {"detail": detail})
    headers = {
        **(headers or {}),
        DETAIL_HEADER: quote(detail[:300], " ,;", errors="replace").strip(),
    }
    return Response(body, status, headers, media_type="application/problem+json")


def install_problem_handlers(app: FastAPI) -> None:
    @app.exception_handler(HistopickError)
    async def explained(request: Request, error: HistopickError) -> Response:
        if error.http_status >= 500:
            log.warning("%s (%r)", error, error.__cause__)
        if request.headers.get("accept", "").startswith("text/html"):  # a link was followed
            return HTMLResponse(render("problem.html", detail=str(error)), error.http_status)
        return problem(error.http_status, str(error), kind=error.problem_type)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        return problem(422, describe_invalid(error.errors()))

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        return problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_: Request, error: ClientDisconnect) -> Response:
        return problem(400, "The request ended early.")
