"""Stores a table's bytes as RankTableChunks."""

import asyncio
import base64
import hashlib

from a5_operator.api import keys, meta
from a5_operator.api.meta import Json
from a5_operator.kube import kinds
from a5_operator.kube.client import Client, Query, ignoring
from a5_operator.ranktable import pack
from a5_operator.ranktable.build import Table


async def store(client: Client, owner: Json, table: Table) -> tuple[str, ...]:
    """The chunks' names. A name follows from the owner and the bytes, so storing twice is harmless."""
    metadata = owner["metadata"]
    names = []
    for data in await asyncio.to_thread(pack.pack, table.data):
        digest = hashlib.sha256(f"{metadata['uid']} {table.digest} ".encode() + data).hexdigest()
        names.append(f"{metadata['name']}-{digest[:20]}")
        chunk = {
            "apiVersion": keys.API_VERSION,
            "kind": "RankTableChunk",
            "metadata": {
                "namespace": metadata["namespace"],
                "name": names[-1],
                "labels": {keys.TABLE_UID: metadata["uid"], keys.TABLE_DIGEST: _label(table.digest)},
                "ownerReferences": [meta.owner_reference(owner)],
            },
            "spec": {"data": base64.b64encode(data).decode()},
        }
        with ignoring(409):
            await client.create(kinds.CHUNK, chunk)
    return tuple(names)


async def delete(client: Client, owner: Json, digest: str) -> None:
    """Those of one table. "All but ours" would take the next leader's too, if the request came late."""
    labels = f"{keys.TABLE_UID}={owner['metadata']['uid']},{keys.TABLE_DIGEST}={_label(digest)}"
    query = Query(kinds.CHUNK, owner["metadata"]["namespace"], labels)
    await client.request("DELETE", query.path, parameters=query.parameters)


def _label(digest: str) -> str:
    return digest.removeprefix("sha256:")[:32]
