"""Works out the JobSet that Kubeflow Trainer would make of a TrainJob and its runtime, for `a5ctl plan -f`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import pydantic

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.errors import UserError, quoted
from a5_operator.workloads import processes, torchrun, trainjob
from a5_operator.workloads.info import group_of
from a5_operator.workloads.manifest import Count, Metadata, Part, Pod, Resources, one_of
from a5_operator.workloads.trainjob import RuntimeRef

_NAMESPACED, _CLUSTER = "TrainingRuntime", "ClusterTrainingRuntime"
_STEP = f"{trainjob.GROUP}/trainjob-ancestor-step"
_NODE = "node"
"""The name of the trainer's container, and of the Job of MPI's workers."""
_RUNTIME = "trainingRuntime"
"""The key under which a TrainJob carries its runtime, or why it has none."""
_MERGE_KEYS = dict.fromkeys(("replicatedJobs", "containers", "initContainers", "volumes", "env"), "name")
_MERGE_KEYS["volumeMounts"] = "mountPath"


class _RuntimeRef(Part):
    name: str = pydantic.Field(pattern="^[a-z0-9][a-z0-9.-]*$")
    kind: Annotated[str, one_of(_CLUSTER, _NAMESPACED)] = _CLUSTER


class _Trainer(Part):
    num_nodes: Count | None = None
    num_proc_per_node: Count | None = None
    resources_per_node: Resources | None = None
    command: tuple[str, ...] | None = None
    args: tuple[str, ...] | None = None


class _Template(Part):
    metadata: Metadata = Metadata()
    spec: dict[str, Any] = pydantic.Field(default_factory=dict)


class _RuntimePatch(Part):
    template: _Template = _Template()


class _Patch(Part):
    training_runtime_spec: _RuntimePatch = _RuntimePatch()


class _TrainJobSpec(Part):
    runtime_ref: _RuntimeRef
    trainer: _Trainer = _Trainer()
    runtime_patches: tuple[_Patch, ...] = ()


class _Named(Part):
    metadata: Metadata = Metadata()


class _TrainJob(_Named):
    spec: _TrainJobSpec


class _Mpi(Part):
    run_launcher_as_node: bool = False


class _Policy(Part):
    num_nodes: Count = 1
    torch: dict[str, Any] | None = None
    mpi: _Mpi | None = None


class _RuntimeSpec(Part):
    ml_policy: _Policy | None = None
    template: _Template


class _Runtime(Part):
    spec: _RuntimeSpec


class _JobSpec(Part):
    parallelism: Count = 1
    template: Pod


class _JobTemplate(_Named):
    spec: _JobSpec


class _Replicated(Part):
    name: str
    template: _JobTemplate


class _JobSetSpec(Part):
    replicated_jobs: list[_Replicated]


def is_train_job(item: Json) -> bool:
    return _kind_of(item) == trainjob.KIND.kind


def is_runtime(item: Json) -> bool:
    return _kind_of(item) in (_NAMESPACED, _CLUSTER)


def has_runtime(item: Json) -> bool:
    return is_train_job(item) and isinstance(item.get(_RUNTIME), dict)


def lacks_runtime(item: Json) -> bool:
    """Whether such a TrainJob asks for NPUs is not known."""
    return is_train_job(item) and not has_runtime(item)


def wanted(item: Json, namespace: str) -> RuntimeRef | None:
    """The runtime of a TrainJob. `job_set_of` says what is wrong with a malformed one."""
    if not is_train_job(item):
        return None
    try:
        found = documents.validate(_TrainJob, item)
    except UserError:
        return None
    return _ref(found.spec.runtime_ref.kind, found.metadata, found.spec.runtime_ref.name, namespace)


def among(items: Iterable[Json], namespace: str) -> dict[RuntimeRef, Json]:
    found = {}
    for item in filter(is_runtime, items):
        try:
            metadata = documents.validate(_Named, item).metadata
        except UserError as error:
            raise UserError(f"in a {_kind_of(item)}, {error}") from None
        found[_ref(_kind_of(item), metadata, metadata.name, namespace)] = item
    return found


def with_runtime(item: Json, namespace: str, runtimes: Mapping[RuntimeRef, Json | str]) -> Json:
    """In place of a runtime that was not found, `runtimes` has the reason."""
    return item | {_RUNTIME: runtimes[ref]} if (ref := wanted(item, namespace)) else item


def job_set_of(item: Json) -> Json:
    """Takes what `with_runtime` returns. Raises UserError."""
    train_job = documents.validate(_TrainJob, item)
    ref = train_job.spec.runtime_ref
    if not has_runtime(item):
        raise UserError(item.get(_RUNTIME) or f"its {ref.kind} {quoted(ref.name)} is missing")
    try:
        runtime = documents.validate(_Runtime, item[_RUNTIME]).spec
        template = runtime.template.json_object()
        for patch in train_job.spec.runtime_patches:
            template = _patched(template, patch.training_runtime_spec.template.json_object())
        jobs = documents.validate(_JobSetSpec, template["spec"]).replicated_jobs
    except UserError as error:
        patched = ", with spec.runtimePatches" * bool(train_job.spec.runtime_patches)
        raise UserError(f"in {ref.kind} {quoted(ref.name)}{patched}, {error}") from None
    changed = [
        _patched(written, _changes(job, runtime.ml_policy, train_job))
        for written, job in zip(template["spec"]["replicatedJobs"], jobs, strict=True)
    ]
    metadata = template["metadata"] | {"name": train_job.metadata.name}
    job_set = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata}
    job_set["spec"] = template["spec"] | {"replicatedJobs": changed}
    return trainjob.merged(job_set, train_job.json_object())


def _changes(job: _Replicated, policy: _Policy | None, train_job: _TrainJob) -> Json:
    """What Trainer's plugins do to one of the runtime's Jobs, as a patch."""
    trainer = train_job.spec.trainer
    is_trainer = (job.template.metadata.labels or {}).get(_STEP) == "trainer"
    mpi = policy and policy.mpi
    # Under MPI the trainer is the launcher, and the workers are the Job `node`.
    has_nodes = job.name == _NODE if mpi else is_trainer
    with_launcher = bool(mpi and mpi.run_launcher_as_node)
    pods = policy.num_nodes if policy and is_trainer else job.template.spec.parallelism
    if has_nodes and trainer.num_nodes is not None:
        pods = max(trainer.num_nodes - 1, 1) if with_launcher else trainer.num_nodes
    container: Json = {"command": trainer.command, "args": trainer.args} if is_trainer else {}
    if policy and trainer.resources_per_node and (is_trainer or (has_nodes and with_launcher)):
        container["resources"] = trainer.resources_per_node.json_object()
    if is_trainer and policy and policy.torch is not None and trainer.num_proc_per_node is not None:
        variables = {torchrun.PROCESSES: str(trainer.num_proc_per_node)}
        variables[torchrun.ADDRESS] = processes.trainers_address(train_job.metadata.name)
        container["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    spec: Json = {"parallelism": pods, "completions": pods}
    if any(each.name == _NODE for each in job.template.spec.template.spec.containers):
        spec["template"] = {"spec": {"containers": [container | {"name": _NODE}]}}
    return {"replicas": 1 if is_trainer else None, "template": {"spec": spec}}


def _patched(old: Any, patch: Any, field: str = "") -> Any:
    """A strategic merge, for the fields that a TrainJob can patch. Null is absent."""
    if isinstance(old, dict) and isinstance(patch, dict):
        return old | {key: _patched(old.get(key), value, key) for key, value in patch.items() if value is not None}
    key = _MERGE_KEYS.get(field)
    if key and isinstance(old, list) and isinstance(patch, list) and all(isinstance(e, dict) for e in (*old, *patch)):
        merged = {str(each.get(key)).strip(): each for each in old}
        for each in patch:
            name = str(each.get(key)).strip()
            merged[name] = _patched(merged.get(name), each)
        return list(merged.values())
    return patch


def _ref(kind: str, metadata: Metadata, name: str, namespace: str) -> RuntimeRef:
    return RuntimeRef(kind, (metadata.namespace or namespace) if kind == _NAMESPACED else None, name)


def _kind_of(item: Json) -> str:
    """One of Trainer's kinds, however it is spelt, or else empty."""
    if group_of(str(item.get("apiVersion", "")).strip().casefold()) not in ("", trainjob.GROUP):
        return ""
    kinds = (trainjob.KIND.kind, _NAMESPACED, _CLUSTER)
    return next((kind for kind in kinds if kind.casefold() == documents.kind_of(item)), "")
