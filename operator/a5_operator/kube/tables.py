"""Reads a published table's chunks."""

import binascii

from a5_operator import documents
from a5_operator.api.ranktable import RankTable, RankTableChunk
from a5_operator.errors import UserError
from a5_operator.kube import kinds
from a5_operator.kube.client import Client


async def fetch_chunks(client: Client, table: RankTable) -> list[bytes]:
    chunks = []
    for name in table.status.chunks:
        body = await client.get(kinds.CHUNK, name, table.metadata.namespace)
        if body is None:
            raise UserError(f"RankTableChunk {name} is gone. If this lasts, delete the RankTable to restart the job")
        try:
            chunks.append(documents.validate(RankTableChunk, body).spec.packed)
        except (binascii.Error, ValueError):
            raise UserError(f"RankTableChunk {name}: spec.data is not base64") from None
    return chunks
