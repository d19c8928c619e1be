"""Finds the runtimes of the TrainJobs that `a5ctl plan -f` reads: in the same files, or else in the cluster."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from a5_operator.api.meta import Json
from a5_operator.cli import common
from a5_operator.errors import UserError
from a5_operator.workloads import runtimes
from a5_operator.workloads.trainjob import RuntimeRef

if TYPE_CHECKING:
    from a5_operator.kube.client import Client


def attached(
    objects: list[Json],
    namespace: str,
    snapshot: Callable[[], list[Json]] | None,
    kubeconfig: Path | None,
    context: str | None,
) -> list[Json]:
    """Without a snapshot the live cluster is asked, and only for runtimes that the files lack."""
    if not (wanted := {ref for item in objects if (ref := runtimes.wanted(item, namespace))}):
        return objects
    found: dict[RuntimeRef, Json | str] = {**runtimes.among(objects, namespace)}
    if (missing := wanted - found.keys()) and snapshot:
        there = runtimes.among(snapshot(), namespace)
        found |= {ref: there.get(ref) or _missing(ref, "the snapshot lacks it too") for ref in missing}
    elif missing:
        found |= common.live(kubeconfig, context, functools.partial(_fetch, missing))
    return [runtimes.with_runtime(item, namespace, found) for item in objects]


async def _fetch(refs: Iterable[RuntimeRef], client: "Client") -> dict[RuntimeRef, Json | str]:
    from a5_operator.kube import evidence
    from a5_operator.kube.client import ApiError

    found: dict[RuntimeRef, Json | str] = {}
    for ref in refs:
        try:
            body = await evidence.get_runtime(client, ref)
        except ApiError as error:
            if error.status != 403:
                raise UserError(f"{ref} cannot be read: {error}") from None
            found[ref] = _missing(ref, "you may not read it in the cluster")
        else:
            found[ref] = body or _missing(ref, "the cluster lacks it too")
    return found


def _missing(ref: RuntimeRef, elsewhere: str) -> str:
    return f"spec.runtimeRef names {ref}, which is not in the files, and {elsewhere}. Add its file with another -f"
