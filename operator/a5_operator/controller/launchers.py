"""Stops and starts the launcher of an MPIJob, through the Job that mpi-operator has made for it.

A Job whose parallelism drops deletes its pod and counts nothing. Unlike a suspension of the MPIJob, this is not undone
by Kueue, and it keeps the launcher from starting before its workers do.
"""

import logging

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.controller.claim_templates import ClaimTemplates
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, ignoring
from a5_operator.workloads import launchers
from a5_operator.workloads.adapters.kubeflow import MPI_JOB
from a5_operator.workloads.info import Launcher, Owner

_log = logging.getLogger(__name__)


def found_in(job: Json) -> Launcher:
    metadata = job["metadata"]
    return Launcher(metadata["name"], metadata["uid"], keys.STOPPED in (metadata.get("annotations") or {}))


async def admit(client: Client, templates: ClaimTemplates, job: Json) -> Json:
    """Stops a Job as it is created or resumed, since its pod could fail before our first run. It never refuses."""
    owner, namespace = Owner.of(job["metadata"]), job["metadata"].get("namespace")
    if owner is None or owner.kind != MPI_JOB.kind:
        return job
    try:
        mpi_job = await client.get(kinds.Kind(owner.api_version, MPI_JOB.plural), owner.name, namespace)
        mpi_job = mpi_job and await templates.resolved(mpi_job)
    except ApiError as error:
        _log.warning("The launcher of MPIJob %s/%s may start before its workers: %s", namespace, owner.name, error)
        return job
    return launchers.held(job, mpi_job) if mpi_job else job


async def stop(client: Client, namespace: str | None, launcher: Launcher) -> bool:
    """Whether its pod no longer counts. If it still does, the Job's next status brings another run."""
    return not (await _scale(client, namespace, launcher, 0, launchers.STOPPED_NOTE)).get("status", {}).get("active")


async def start(client: Client, namespace: str | None, launcher: Launcher) -> None:
    await _scale(client, namespace, launcher, 1, None)


async def _scale(client: Client, namespace: str | None, launcher: Launcher, pods: int, note: str | None) -> Json:
    patch = {"metadata": {"uid": launcher.uid, "annotations": {keys.STOPPED: note}}, "spec": {"parallelism": pods}}
    with ignoring(404):
        return await client.patch(kinds.JOB.path(namespace, launcher.name), patch)
    return {}
