"""Signing in and out, and a team's tokens."""

import re

from fastapi import APIRouter, HTTPException, Response

from histopick.schemas.teams import NewToken, TokenInfo
from histopick_dashboard.visit import Visit
from histopick_store.web import TOKEN_COOKIE

router = APIRouter()

COOKIE_SECONDS = 30 * 24 * 3600


@router.get("/sign-in")
async def sign_in_form(visit: Visit, to: str = "/", token: str = "") -> Response:
    """Show the form, unless the link that `histopick serve` prints has brought the token."""
    if token:
        return await _signed_in(visit, token, to)
    return visit.page("sign_in.html", is_refused=False)


@router.post("/sign-in")
async def sign_in(visit: Visit, to: str = "/") -> Response:
    return await _signed_in(visit, (await visit.form()).get("token", "").strip() or "none", to)


async def _signed_in(visit: Visit, token: str, to: str) -> Response:
    if not (token.isascii() and token.isprintable()):  # no header or cookie could carry it
        return visit.page("sign_in.html", is_refused=True)
    try:
        await visit.send("GET", "/me", token)
    except HTTPException as error:
        if error.status_code != 401:
            raise
        return visit.page("sign_in.html", is_refused=True)
    response = visit.go_to(to if re.match(r"/\w", to) else "/")  # never another host
    is_secure = visit.request.headers.get("origin", "").startswith("https:")
    # Lax, so that a link in an email opens its page. The cookie alone never changes anything.
    response.set_cookie(
        TOKEN_COOKIE, token, COOKIE_SECONDS, secure=is_secure, httponly=True, samesite="lax"
    )
    return response


@router.post("/sign-out")
async def sign_out(visit: Visit) -> Response:
    (response := visit.go_to("/sign-in")).delete_cookie(TOKEN_COOKIE)
    return response


@router.get("/tokens")
async def tokens(visit: Visit, after: int = -1) -> Response:
    return visit.page("tokens.html", tokens=await visit.rows(TokenInfo, "/tokens", after=after))


@router.post("/tokens")
async def create_token(visit: Visit) -> Response:
    reply = await visit.send("POST", "/tokens", json=await visit.form() | {"unique": True})
    return visit.page("new_token.html", token=NewToken.model_validate_json(reply.content))


@router.post("/tokens/{token_id}/revoke")
async def revoke_token(visit: Visit, token_id: int) -> Response:
    await visit.send("DELETE", f"/tokens/{token_id}")
    return visit.go_to("/tokens")
