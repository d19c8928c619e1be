"""How many processes a pod's launcher starts. Each rank of the table needs one, so that should be the pod's NPUs."""

import re
from collections.abc import Mapping

from a5_operator import documents
from a5_operator.api.meta import Json
from a5_operator.errors import UserError, counted, quoted
from a5_operator.workloads import needs, torchrun, trainjob
from a5_operator.workloads.adapters.jobset import JOB_SET
from a5_operator.workloads.info import number
from a5_operator.workloads.manifest import Part, Resources

_FLAG = re.compile(r"""(--(?:nproc[-_]per[-_]node|local_worker_num))[=\s]+["']?([^\s"';\\]+)""")
"""torchrun's and msrun's."""
_COMMENT = re.compile(r"(?m)^[ \t]*#.*$")
_REFERENCE = re.compile(r"\$[({]?(\w+)[)}]?")
_JOB_SET_NAME = "jobset.sigs.k8s.io/jobset-name"
_KUBEFLOW_OPERATOR = "training.kubeflow.org/operator-name"
LABELS = (_JOB_SET_NAME, _KUBEFLOW_OPERATOR)
"""The labels that `warning` reads."""
_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
_IN_TRAIN_JOB = "spec.trainer.numProcPerNode of the TrainJob"


class _Trainer(Part):
    num_proc_per_node: int | str | None = None
    env: tuple[Json, ...] = ()
    resources_per_node: Resources | None = None


class _TrainJobSpec(Part):
    trainer: _Trainer = _Trainer()


def adjust(pod: Json, workload: Json | None) -> list[str]:
    """Replaces the count that Trainer has taken from the CPUs, and returns the warning about any other wrong one."""
    spec, labels = pod["spec"], pod["metadata"].get("labels") or {}
    if workload and (default := _trainers_default(workload, labels.get(_REPLICATED_JOB))):
        # With envInjection, containers without NPUs have the count too.
        written = (each for each in needs.containers(spec) if _is_from_trainer(each, labels) and not _tunes_alone(each))
        for container in written:
            for variable in container.get("env") or ():
                if (variable.get("name"), variable.get("value")) == (torchrun.PROCESSES, default):
                    variable["value"] = str(needs.lasting_npus(spec))
    return [found] if (found := warning(spec, labels)) else []


def warning(spec: Json, labels: Mapping[str, str]) -> str | None:
    """Says how the count that is written in the pod differs from its NPUs. One that a script works out is not known."""
    container = next(filter(needs.npus_of, spec.get("containers") or ()), None)
    if container is None:
        return None
    npus, values = needs.npus_of(container), _values(container)
    words = map(str, [*(container.get("command") or ()), *(container.get("args") or ())])
    script = " ".join(_COMMENT.sub("", word) for word in words)
    # A flag wins over the variable. A script may have several, as when one process prepares the data.
    counts = [(flag, _expanded(text, values, script)) for flag, text in _FLAG.findall(script)]
    by_variable = [(torchrun.PROCESSES, _expanded(f"${torchrun.PROCESSES}", values, script))]
    used = counts + by_variable * (not counts or script.count("torchrun") > len(counts))
    effects = [_effect(text, npus, values) for _, text in used]
    if not all(effects):
        return None
    source, text = counts[-1] if counts else (torchrun.PROCESSES, values[torchrun.PROCESSES])
    field = source
    if not counts and _is_from_trainer(container, labels):
        field = _IN_TRAIN_JOB
    elif not counts and labels.get(_KUBEFLOW_OPERATOR) == "pytorchjob-controller":
        field = "spec.nprocPerNode of the PyTorchJob"
    has = f"Container {quoted(container.get('name'))} has {counted(npus, 'NPU')}"
    if field == _IN_TRAIN_JOB and _tunes_alone(container):
        return f"{has}, but Trainer has chosen torchtune's recipe for one device. Set {_IN_TRAIN_JOB} to {npus}."
    effect = _effect(text, npus, values)
    return f"{has}, but {source} is {text.strip()}, so {effect}. For a process on each NPU, set {field} to {npus}."


def _effect(text: str, npus: int, values: Mapping[str, str]) -> str | None:
    """What goes wrong with this count, if anything."""
    if (count := number(text := text.strip(), 9)) is not None:
        return None if count == npus else f"it starts {count:,} process{'' if count == 1 else 'es'}"
    # With `auto`, torchrun counts NPUs only if importing torch loads torch_npu, as it does since PyTorch 2.5.
    if text == "cpu" or (text == "auto" and values.get("TORCH_DEVICE_BACKEND_AUTOLOAD") == "0"):
        return "torchrun starts a process for each of the host's CPUs"
    return "torchrun looks for another kind of device" if text in ("gpu", "xpu") else None


def _values(container: Json) -> dict[str, str]:
    """The last entry of a name counts. The value of a reference is not known, and is empty."""
    return {variable.get("name"): str(variable.get("value") or "") for variable in container.get("env") or ()}


def _expanded(text: str, values: Mapping[str, str], script: str) -> str:
    found = _REFERENCE.fullmatch(text)
    return values.get(found[1], "") if found and f"{found[1]}=" not in script else text


def trainers_address(train_job: str) -> str:
    return f"{train_job}-node-0-0.{train_job}"


def _is_from_trainer(container: Json, labels: Mapping[str, str]) -> bool:
    """Whether Trainer's torch plugin has written the count. It writes its address too, or else a torchtune command."""
    if (name := labels.get(_JOB_SET_NAME)) is None:
        return False
    is_tune = {"tune", "run", "--config"} <= set(map(str, container.get("command") or ()))
    return is_tune or _values(container).get(torchrun.ADDRESS) == trainers_address(name)


def _tunes_alone(container: Json) -> bool:
    """For a count of 1 on one node, Trainer writes a torchtune command that runs no torchrun, whatever the variable."""
    return any(str(word).endswith("_finetune_single_device") for word in container.get("command") or ())


def _trainers_default(job_set: Json, replicated_job: str | None) -> str | None:
    """The count that Trainer gives a TrainJob that states none: its CPUs, or 1. Any other value is the user's."""
    if (spec := trainjob.spec_of(job_set)) is None:
        return None
    try:
        trainer, roles = documents.validate(_TrainJobSpec, spec).trainer, JOB_SET.info(job_set, None).roles
    except UserError:
        return None
    if trainer.num_proc_per_node is not None or any(each.get("name") == torchrun.PROCESSES for each in trainer.env):
        return None
    # The pod's own resources will not do, since a LimitRange may have added to them.
    template: Json = next((role.template["spec"] for role in roles if role.set_name == replicated_job), {})
    resources = next((each.get("resources") for each in needs.containers(template) if needs.npus_of(each)), None)
    if trainer.resources_per_node:
        resources = trainer.resources_per_node.json_object()
    amounts = (((resources or {}).get(field) or {}).get("cpu", 0) for field in ("requests", "limits"))
    millicores = next(filter(None, (needs.amount("cpu", amount) for amount in amounts)), 1)
    return str(-(-millicores // 1000))
