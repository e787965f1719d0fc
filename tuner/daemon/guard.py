"""What every request passes before any of its body is read."""

from pathlib import Path
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tuner.daemon.identity import CHALLENGE_HEADER, PROOF_HEADER, proof_for

PAGE_FOLDER = Path(__file__).parent / "static"
_PUBLIC = {"/", "/healthz", "/openapi.json", *(f"/{file.name}" for file in PAGE_FOLDER.iterdir())}
_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]
_SMALL_BODY_BYTES = 1 << 16


class Guard:
    def __init__(self, app: ASGIApp, token: str, max_upload_bytes: int) -> None:
        self._app = app
        self._token = token
        self._max_upload_bytes = max_upload_bytes

    def _admits(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_right = compare_digest(token.encode("latin-1"), self._token.encode())
        return scheme.lower() == "bearer" and is_right

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, received = Headers(scope=scope), 0
        is_upload = scope["path"] == "/api/jobs" and "multipart/" in headers.get("content-type", "")
        limit = self._max_upload_bytes if is_upload else _SMALL_BODY_BYTES
        too_large = f"the request is larger than the daemon's limit of {limit} bytes"

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, too_large)
            return message

        async def hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), *_HEADERS]
            await send(message)

        answer = self._app
        if CHALLENGE_HEADER in headers:
            # The server's address is the socket's own, whatever the request says.
            proof = proof_for(headers[CHALLENGE_HEADER], self._token, scope["server"])
            answer = Response(headers={PROOF_HEADER: proof}) if proof else Response(status_code=401)
        elif scope["path"] not in _PUBLIC and not self._admits(headers):
            detail = {"detail": "the token is missing or wrong"}
            answer = JSONResponse(detail, 401, {"www-authenticate": "Bearer"})
        elif int(headers.get("content-length", 0)) > limit:
            answer = JSONResponse({"detail": too_large}, 413)
        await answer(scope, limited, hardened)
