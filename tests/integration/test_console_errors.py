"""The console's response to an unexpected exception."""

import asyncio

import httpx
import pytest

from toponode.console.app import create_app


async def request_path(app, path):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        return await client.get(path)


@pytest.mark.parametrize("path", ["/failing", "/api/failing"])
def test_unexpected_exception_response_has_security_headers(site, path):
    app = create_app(site.settings, site.database)

    @app.get(path)
    def raise_unexpected_error():
        raise RuntimeError

    response = asyncio.run(request_path(app, path))

    assert response.status_code == 500
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert response.headers["cache-control"] == "no-store"
