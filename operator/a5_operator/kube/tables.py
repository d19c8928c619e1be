"""Finds a job's RankTable, and reads its chunks."""

import binascii
import re
from collections.abc import AsyncIterator
from typing import NamedTuple

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.api.ranktable import RankTable, RankTableChunk
from a5_operator.errors import UserError, listed, quoted
from a5_operator.kube import kinds
from a5_operator.kube.client import Client, Query

_SHORT_NAMES = {"sts": "statefulset", "deploy": "deployment", "lws": "leaderworkerset", "acjob": "ascendjob"}
_SHORT_NAMES |= {"trainjob": "jobset", "trainjobs": "jobset"}  # A TrainJob runs as a JobSet of its own name.


class JobName(NamedTuple):
    kind: str
    """As it ends a RankTable's name. Empty for any."""
    name: str

    @classmethod
    def parse(cls, text: str) -> "JobName":
        """A RankTable's name, or a workload's, with or without its kind as kubectl writes it."""
        match = re.fullmatch(r"(?:([a-z][a-z0-9.-]*)/)?([a-z0-9][a-z0-9._-]*)", text.strip().lower())
        if match is None:
            raise UserError(f"{quoted(text)} is not a Kubernetes name")
        kind, _, group = (match[1] or "").partition(".")
        return cls("vcjob" if "volcano" in group else _SHORT_NAMES.get(kind, kind.removesuffix("s")), match[2])


async def find(client: Client, job: JobName, namespace: str) -> RankTable | None:
    kind, name = job
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", namespace):
        raise UserError(f"{quoted(namespace)} is not a Kubernetes name")
    if kind in ("", "ranktable", "job") and (body := await client.get(kinds.RANK_TABLE, name, namespace)):
        return documents.validate(RankTable, body)
    found = {
        body["metadata"]["name"]: body
        for body in await client.items(Query(kinds.RANK_TABLE, namespace))
        if (
            body["spec"]["workload"]["name"].lower() == name
            and kind in ("", body["metadata"]["name"].rpartition(".")[2].partition("-")[0])
        )
        or _has_parent(body, job)
        or any(each["name"] == name and kind in ("", each["kind"].lower()) for each in body["spec"].get("members", ()))
    }
    if len(found) > 1:
        raise UserError(f"{name} has several RankTables. Name one of {listed(sorted(found), 8)}")
    return next((documents.validate(RankTable, body) for body in found.values()), None)


def _has_parent(table: Json, job: JobName) -> bool:
    """The RayClusters of a RayJob or RayService have random names."""
    kind, _, name = (table["spec"]["workload"].get("parent") or "").lower().partition("/")
    return name == job.name and job.kind in ("", kind)


async def fetch_chunks(client: Client, table: RankTable) -> list[bytes]:
    return [chunk async for chunk in each_chunk(client, table)]


async def each_chunk(client: Client, table: RankTable) -> AsyncIterator[bytes]:
    if overstatement := table.status.overstatement:
        raise UserError(f"{overstatement}. Delete the RankTable to restart the job")
    for name in table.status.chunks:
        body = await client.get(kinds.CHUNK, name, table.metadata.namespace)
        if body is None:
            raise UserError(f"RankTableChunk {name} is gone. If this lasts, delete the RankTable to restart the job")
        try:
            yield documents.validate(RankTableChunk, body).spec.packed
        except (binascii.Error, ValueError):
            raise UserError(f"RankTableChunk {name}: spec.data is not base64") from None
