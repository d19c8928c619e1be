"""PyTorchJobs, MPIJobs and AscendJobs, which all have Kubeflow's roles and labels."""

import dataclasses
import functools

import pydantic

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.workloads import manifest
from a5_operator.workloads.info import (
    JOB_OWNER,
    Adapter,
    Deadline,
    Launcher,
    Membership,
    PodMetadata,
    PodSet,
    Ref,
    SafeRestart,
    Shield,
    WorkloadInfo,
)
from a5_operator.workloads.manifest import Count, Metadata, Part, Pod

_PREFIX = "training.kubeflow.org/"
_REPLICA_INDEX = f"{_PREFIX}replica-index"
_WORKER = "worker"
_LAUNCHER = "launcher"
_CLEANING = ("Running", "All")


class _Replicas(Part):
    replicas: Count | None = None
    template: Pod


class _RunPolicy(Part):
    suspend: bool = False
    active_deadline_seconds: int | None = None
    clean_pod_policy: str = "None"


class _Spec(Part):
    replica_specs: dict[str, _Replicas] = pydantic.Field(
        validation_alias=pydantic.AliasChoices("replicaSpecs", "pytorchReplicaSpecs", "mpiReplicaSpecs")
    )
    run_policy: _RunPolicy = _RunPolicy()
    run_launcher_as_worker: bool = False
    launcher_creation_policy: str = "AtStartup"


class _Status(manifest.Status):
    start_time: str | None = None


class _Job(Part):
    metadata: Metadata = Metadata()
    spec: _Spec
    status: _Status = _Status()

    def info(self, default_workers: int) -> WorkloadInfo:
        roles = []
        for written, found in self.spec.replica_specs.items():
            name = written.lower()
            pods = (default_workers if name == _WORKER else 1) if found.replicas is None else found.replicas
            short = {"job-name": self.metadata.name, "replica-type": name}
            labels = short | {_PREFIX + key: value for key, value in short.items()}
            roles.append(PodSet(name, pods, found.template.json_object(), _REPLICA_INDEX, labels=labels))
        roles.sort(key=lambda role: role.name == _WORKER)
        policy, outcome = self.spec.run_policy, self.status.outcome(("Succeeded",), ("Failed",))
        deadline = Deadline.of(policy.active_deadline_seconds, self.status.start_time)
        return WorkloadInfo(tuple(roles), policy.suspend, outcome, deadline=deadline)


def _claim(group: str, kind: str, pod: PodMetadata) -> Membership | None:
    if (owner := pod.owner_of_kind(group, kind)) is None:
        return None
    role = (pod.text(f"{_PREFIX}replica-type") or pod.text(f"{_PREFIX}job-role")).lower()
    index = 0 if role == _LAUNCHER else pod.number(_REPLICA_INDEX)
    return Membership(Ref(owner.api_version, kind, owner.name), role, index)


def _info(body: Json, _part: str | None) -> WorkloadInfo:
    return documents.validate(_Job, body).info(default_workers=1)


def _claim_for_mpi(pod: PodMetadata) -> Membership | None:
    name = pod.text(f"{_PREFIX}job-name")
    if name and pod.text(f"{_PREFIX}operator-name") == "mpi-operator" and pod.owner_of_kind("batch", "Job"):
        return Membership(Ref("kubeflow.org/v2beta1", "MPIJob", name), _LAUNCHER, 0)
    return _claim("kubeflow.org", "MPIJob", pod)


def _mpi(body: Json, _part: str | None) -> WorkloadInfo:
    job = documents.validate(_Job, body)
    info = job.info(default_workers=0)
    first = int(job.spec.run_launcher_as_worker)
    roles = tuple(dataclasses.replace(role, first_index=first * (role.name == _WORKER)) for role in info.roles)
    problem = None
    if job.spec.launcher_creation_policy != "AtStartup" and sum(bool(role.npus and role.pods) for role in roles) > 1:
        problem = "The launcher has NPUs, so the workers wait for it. Set spec.launcherCreationPolicy to AtStartup."
    in_place_problem, restart = None, SafeRestart()
    if not any(role.npus for role in roles if role.name == _LAUNCHER):
        restart = SafeRestart(launcher=Launcher(f"{job.metadata.name}-{_LAUNCHER}"))
        in_place_problem = (
            "The launcher has no NPUs, so a5-run cannot restart mpirun. Set spec.runLauncherAsWorker to true, and "
            "give the launcher NPUs."
        )
    # The deadline is that of the launcher's Job, with its own start. The workers go only if the job cleans them up.
    policy = job.spec.run_policy
    ends = job.spec.launcher_creation_policy == "AtStartup" and policy.clean_pod_policy in _CLEANING
    info = dataclasses.replace(info, deadline=Deadline.of(policy.active_deadline_seconds) if ends else None)
    return dataclasses.replace(
        info, roles=roles, problem=problem, restart=restart, ends_with_leader=True, in_place_problem=in_place_problem
    )


def _adapter(group: str, kind: str) -> Adapter:
    return Adapter(group, kind, f"{kind.lower()}s", kind.lower(), functools.partial(_claim, group, kind), _info)


# The Training Operator lists a job's pods by this label. It makes a hidden pod again once the name is free.
PYTORCH_JOB = _adapter("kubeflow.org", "PyTorchJob")._replace(shield=Shield(labels_off=(f"{_PREFIX}operator-name",)))
ASCEND_JOB = _adapter("mindxdl.gitee.com", "AscendJob")
MPI_JOB = Adapter("kubeflow.org", "MPIJob", "mpijobs", "mpijob", _claim_for_mpi, _mpi, (JOB_OWNER,))
