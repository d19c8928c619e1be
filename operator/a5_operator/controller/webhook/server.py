"""kopf's webhook server, with the pods' hooks and the warnings beside its handlers."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import kopf
from aiohttp import web

from a5_operator.controller.webhook import advice, pods
from a5_operator.controller.webhook.advice import Advisor
from a5_operator.controller.webhook.certificates import CertSource
from a5_operator.controller.webhook.pods import PodHooks


class Server(kopf.WebhookServer):
    def __init__(
        self, address: str, port: int, certificates: CertSource | Path, hooks: PodHooks, advisor: Advisor
    ) -> None:
        super().__init__(addr=address, port=port)
        self.listening = False
        self._hooks, self._advisor = hooks, advisor
        if isinstance(certificates, Path):
            self.certfile, self.pkeyfile = certificates / "tls.crt", certificates / "tls.key"
        else:
            self.certfile = self.pkeyfile = certificates.file
            # kopf would stop listening to load a new file. The source loads it in place.
            self.context, self.file_check_interval = certificates.context, float("inf")

    async def __call__(self, fn: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        async def route(request: Any, webhook: str | None = None, **rest: Any) -> Any:
            if webhook in pods.PATHS:
                return await self._hooks.answer(webhook, request)
            if webhook == advice.PATH:
                return await self._advisor.answer(request)
            return await fn(request, webhook=webhook, **rest)

        async for config in super().__call__(route):
            self.listening = True
            yield config

    @staticmethod
    async def _serve(fn: Any, request: web.Request) -> web.Response:
        try:
            return await kopf.WebhookServer._serve(fn, request)
        except RecursionError:
            # A custom resource may nest deeper than Python's parser can follow. The webhook's failurePolicy applies.
            raise web.HTTPBadRequest(reason="The object is nested too deeply") from None
