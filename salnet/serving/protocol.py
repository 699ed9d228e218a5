"""Authorizing a request, reading its body within limits, and rejecting it."""

import asyncio
import secrets
from contextlib import suppress
from ipaddress import ip_address
from typing import override

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

_LINGER_SECONDS = 5


def check_token(credentials: str, token: bytes) -> None:
    """Raise 401 unless a bearer's `credentials` equal `token`."""
    if not secrets.compare_digest(credentials.encode("latin-1"), token):
        message = "Send the server's token in the header Authorization: Bearer TOKEN."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def check_origin(request: Request) -> None:
    """Raise 403 if a web page on another origin sent `request`, directly or by DNS rebinding."""
    url = request.url
    is_local = url.hostname == "localhost"
    with suppress(ValueError):
        is_local = ip_address(url.hostname or "").is_loopback
    if not is_local or request.headers.get("origin") not in (None, f"{url.scheme}://{url.netloc}"):
        raise HTTPException(
            403, "Without a token, Host must be localhost or a loopback address, and match Origin."
        )


async def read_upload(request: Request, max_megabytes: int, timeout: float) -> bytes:
    """Return the body of `request` or, if it is a multipart form, its only file."""
    received_size = 0

    def check_size(size: int) -> None:
        if size > max_megabytes * 10**6:
            raise HTTPException(413, f"The body exceeds --max-megabytes {max_megabytes}.")

    async def receive() -> Message:
        nonlocal received_size
        message = await request.receive()
        request.state.has_more_body = message.get("more_body", False)
        check_size(received_size := received_size + len(message.get("body", b"")))
        return message

    check_size(int(request.headers.get("content-length", 0)))
    limited = Request(request.scope, receive)
    try:
        async with asyncio.timeout(timeout):
            if not request.headers.get("content-type", "").startswith("multipart/form-data"):
                return await limited.body()
            async with limited.form(max_files=1) as form:
                for _, field in form.multi_items():
                    if isinstance(field, UploadFile):
                        return await field.read()
    except TimeoutError:
        raise HTTPException(408, f"The body took over --upload-timeout {timeout} s.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The client disconnected during the upload.") from None
    raise HTTPException(400, "The form has no file. With curl, use -F image=@FILE.")


class LingeringResponse(JSONResponse):
    """Discards an unread body before closing, or the client would get a TCP reset instead."""

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more_body = getattr(Request(scope).state, "has_more_body", True)
        headers = self.raw_headers + [(b"connection", b"close")] * has_more_body
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while has_more_body:
                    has_more_body = (await receive()).get("more_body", False)
        await send({"type": "http.response.body"})
