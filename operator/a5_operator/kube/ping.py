"""Asks the API server to call the webhook, with a dry run that needs no right to pods."""

import asyncio
import time

from a5_operator.api import keys
from a5_operator.errors import UserError
from a5_operator.kube import kinds
from a5_operator.kube.client import Client

_RETRY_SECONDS = 0.25


async def ping(client: Client, namespace: str) -> None:
    """Raises UserError unless the webhook has answered."""
    metadata = {"generateName": "ping-", "labels": {keys.PING: "true"}}
    chunk = {"apiVersion": keys.API_VERSION, "kind": "RankTableChunk", "metadata": metadata, "spec": {"data": ""}}
    answer = await client.request("POST", kinds.CHUNK.path(namespace), chunk, {"dryRun": "All"})
    if keys.PING not in (answer["metadata"].get("annotations") or {}):
        raise UserError(f"the API server does not call the webhook; see MutatingWebhookConfiguration {keys.WEBHOOK}")


async def until_answered(client: Client, namespace: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await ping(client, namespace)
        except UserError as error:
            if time.monotonic() > deadline:
                raise UserError(f"no answer from the webhook in {seconds:g} s: {error}. Run `a5ctl doctor`") from None
        await asyncio.sleep(_RETRY_SECONDS)
