"""A client for Prometheus' query API. It talks only to the URL that the user has given, and follows no redirect."""

import math
import os
import ssl
from typing import Any, Self

import aiohttp
import orjson
from yarl import URL

from a5_operator.errors import UserError, quoted
from a5_operator.kube import proxy
from a5_operator.usage.history import Point, Query, Series

_TIMEOUT_SECONDS = 150
"""Prometheus gives up after two minutes by default, and then says why."""
_MAX_ANSWER_BYTES = 256 * 2**20
_ADVICE = {
    401: "Give --prometheus-token-file, or put USER:PASSWORD@ into the URL",
    403: "Check the token's or the user's rights",
    404: "Give the URL of Prometheus' own pages, with its path prefix if it has one",
}


class Prometheus:
    def __init__(self, url: str, token: str | None, tls: ssl.SSLContext) -> None:
        parsed = _parse_url(url)
        if token and parsed.user:
            raise UserError("--prometheus has a user, and a token is given too; leave out one of them")
        self.url = parsed.with_user(None)
        self.warnings: list[str] = []
        """What the server says of its answers, such as that one of its stores did not answer."""
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        if parsed.user:
            self._headers["Authorization"] = aiohttp.encode_basic_auth(parsed.user, parsed.password or "")
        self._tls = tls

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            proxy=proxy.from_environment(self.url, os.environ),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS, connect=10),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def query(self, query: Query) -> list[Series]:
        return await self._ask("query", query=query.expression, time=query.time)

    async def query_range(self, expression: str, times: range) -> list[Series]:
        return await self._ask("query_range", query=expression, start=times[0], end=times[-1], step=times.step)

    async def _ask(self, endpoint: str, **parameters: str | int) -> list[Series]:
        url, data = self.url / "api/v1" / endpoint, bytearray()
        try:
            async with self._session.get(url, params=parameters, ssl=self._tls, allow_redirects=False) as response:
                async for block in response.content.iter_any():
                    data += block
                    if len(data) > _MAX_ANSWER_BYTES:
                        raise UserError(f"Prometheus at {self.url} sent more than 256 MiB; ask for a shorter period")
        except aiohttp.ClientConnectorCertificateError as error:
            problem = getattr(error.certificate_error, "verify_message", error.certificate_error)
            raise UserError(
                f"the certificate of Prometheus at {self.url} is not trusted: {problem}. Check --prometheus-ca-file"
            ) from None
        except TimeoutError:
            raise UserError(f"Prometheus at {self.url} did not answer in time") from None
        except aiohttp.ClientError as error:
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
            raise UserError(f"Prometheus at {self.url} cannot be reached: {cause}") from None
        return self._parse(response, data)

    def _parse(self, response: aiohttp.ClientResponse, data: bytearray) -> list[Series]:
        try:
            body = orjson.loads(data)
            if body["status"] == "error":
                raise UserError(f"Prometheus at {self.url} refused a query: {str(body['error'])[:300]}")
            self.warnings += map(str, body.get("warnings") or ())
            return [series for series in map(_series, body["data"]["result"]) if series.points]
        except (ValueError, LookupError, TypeError, AttributeError):
            advice = _ADVICE.get(response.status, "That is not an answer of Prometheus' API")
            if location := response.headers.get("Location"):
                advice = f"It redirects to {quoted(location)}, which is not followed"
            raise UserError(f"{self.url} answered {response.status} {response.reason}. {advice}") from None


def _series(item: Any) -> Series:
    points = (Point(float(time), float(value)) for time, value in item.get("values") or [item["value"]])
    return Series(dict(item["metric"]), [point for point in points if math.isfinite(point.value)])


def _parse_url(text: str) -> URL:
    """The text may hold a password, so no message repeats it."""
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise UserError("--prometheus must be a URL with http:// or https://, such as https://prometheus.example:9090")
    # A URL that is copied from the browser or from a script has more than the prefix.
    path = url.path.rstrip("/")
    for page in ("/graph", "/query", "/api/v1"):
        path = path.removesuffix(page)
    return url.with_path(path)
