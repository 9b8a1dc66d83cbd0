"""Applies the security rules that hold for every request and every response."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_BODY_BYTES = 64 * 1024
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# These routes return no patient data, so monitoring may bypass the HTTPS proxy.
_PLAIN_HTTP_PATHS = ("/healthz", "/metrics")


class SecurityMiddleware:
    """Rejects unencrypted and oversized requests, and adds security headers to all responses."""

    def __init__(self, app: ASGIApp, *, https_only: bool) -> None:
        self._app = app
        self._https_only = https_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Reject the request, or pass it to the application."""

        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        handler = self._check_request(scope) or self._app
        await handler(scope, receive, send_with_security_headers)

    def _check_request(self, scope: Scope) -> PlainTextResponse | None:
        """Return the response that rejects the request, or None if the request is acceptable."""
        # uvicorn sets the scheme from X-Forwarded-Proto only for requests from `console.proxy`.
        is_https = scope["scheme"] == "https"
        if self._https_only and not is_https and scope["path"] not in _PLAIN_HTTP_PATHS:
            return PlainTextResponse(
                "The console requires HTTPS. Connect through the proxy that console.proxy names, "
                "which must set X-Forwarded-Proto.",
                403,
            )
        headers = Headers(scope=scope)
        body_bytes = int(headers.get("content-length", 0))
        if "transfer-encoding" in headers or body_bytes > _MAX_BODY_BYTES:
            return PlainTextResponse(
                f"A request body must have a Content-Length of at most {_MAX_BODY_BYTES} bytes.",
                413,
            )
        return None
