"""What a workload asks for, whatever its kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from a5_operator.api.meta import Json
from a5_operator.api.ranktable import MAX_PODS, PodSetSpec, Workload
from a5_operator.api.settings import Restart, Settings
from a5_operator.errors import UserError
from a5_operator.workloads import blocks, mindcluster, settings
from a5_operator.workloads.blocks import BlockSizes
from a5_operator.workloads.info import Adapter, PodSet, Ref, WorkloadInfo
from a5_operator.workloads.pods import Pod


@dataclass(frozen=True)
class Gang:
    kind: str
    namespace: str
    name: str
    """The workload's name."""
    table: str
    created: str
    info: WorkloadInfo
    roles: tuple[PodSet, ...]
    """Those that take ranks, in the order of their ranks."""
    size: int
    settings: Settings
    problem: str | None
    """Why this workload can never form a gang, and the fix."""
    ignored_edit: str | None = None
    """Why the workload's settings are not used. The job has started, and goes on with its last good ones."""
    pod_sets: tuple[PodSetSpec, ...] = ()
    """As its RankTable stores them. `podsets.of` works them out."""
    role_blocks: Mapping[str, BlockSizes] = field(default_factory=dict)
    """By role, where the roles differ in their block sizes. The settings then have none."""
    priority: int = 0
    """As its RankTable stores it."""
    members: tuple[Workload, ...] = ()
    """The workloads whose replicas make up a group."""
    advice: str | None = None
    """Why a group lacks pods, and the fix."""

    @property
    def suspended(self) -> bool:
        return self.info.suspended or not self.size


def of(
    adapter: Adapter,
    workload: Json,
    ref: Ref | None = None,
    table: str = "",
    pods: Sequence[Pod] = (),
    last_good: Settings | None = None,
) -> Gang:
    """Without `ref`, this is the gang that a new pod would join. A malformed workload gives a gang with a problem.

    `last_good` are the settings to go on with if the workload's are wrong.
    """
    metadata, info = workload["metadata"], WorkloadInfo(())
    job_settings, ignored_edit = last_good or Settings(), None
    role_blocks: dict[str, BlockSizes] = {}
    try:
        info = adapter.info(workload, ref.part if ref else None)
        if ref and ref.part and pods:
            # During a rollout the template describes the next replicas, and must not upset those that run.
            newest = max(pods, key=lambda pod: (not pod.deleting, pod.created))
            info, written = _as_made(info, newest), [settings.consent(metadata), newest.settings]
            problem = _too_large(_ranked(info)) or (info.problem if newest.gated else None)
            made = {pod.member.role: pod for pod in pods if pod.member.revision == newest.member.revision}
            samples = [made.get(role.name, newest) for role in _ranked(info)]
            # The sizes of a gang that lacks a role's pods are checked once it has them.
            own = [(pod.npus, [pod.settings]) for pod in samples if all(role.name in made for role in _ranked(info))]
        else:
            # A workload that is scaled to 0 has no ranks, but its last pods still need its settings to end well.
            written = [*(role.template["metadata"] for role in _ranked(info) or info.roles), metadata]
            problem = obstacle(info, metadata)
            own = [(role.npus, [role.template["metadata"], metadata]) for role in _ranked(info)]
        # Blocks are not worth checking in a workload that has a problem already.
        sized = [] if problem else [(role, *each) for role, each in zip(_ranked(info), own, strict=False) if each[0]]
        try:
            job_settings, role_blocks = _with_blocks(settings.of(written), sized)
            if job_settings.restart is Restart.IN_PLACE and info.in_place_problem:
                raise UserError(info.in_place_problem.rstrip("."))
        except UserError as error:
            if last_good is None:
                raise
            job_settings, role_blocks, ignored_edit = last_good, {}, f"{error}."
            if sized:
                kept = BlockSizes.of(last_good)
                blocks.check([blocks.Role(role.name, role.pods, npus, kept) for role, npus, _ in sized], last_good)
    except UserError as error:
        problem, ignored_edit = ignored_edit or f"{error}.", None
    roles = _ranked(info)
    return Gang(
        kind=adapter.kind,
        namespace=metadata.get("namespace", ""),
        name=ref.name if ref else metadata.get("name", ""),
        table=table,
        created=metadata.get("creationTimestamp") or "",
        info=info,
        roles=roles,
        size=sum(role.pods for role in roles),
        settings=job_settings,
        problem=problem,
        ignored_edit=ignored_edit,
        role_blocks=role_blocks,
    )


def obstacle(info: WorkloadInfo, metadata: Json) -> str | None:
    roles = _ranked(info)
    templates = list({id(role.template): role.template for role in roles}.values())  # A JobSet's Jobs share theirs.
    return _too_large(roles) or mindcluster.unsupported(templates, metadata) or info.problem


def _too_large(roles: tuple[PodSet, ...]) -> str | None:
    if (size := sum(role.pods for role in roles)) <= MAX_PODS:
        return None
    return f"It has {size:,} pods with NPUs, and a gang can have {MAX_PODS:,} pods. Give each pod more NPUs."


def _as_made(info: WorkloadInfo, pod: Pod) -> WorkloadInfo:
    *leaders, workers = info.roles
    size = pod.member.size
    return replace(info, roles=(*leaders, replace(workers, pods=size - len(leaders)))) if size else info


def _ranked(info: WorkloadInfo) -> tuple[PodSet, ...]:
    # Where no template has NPUs, the pods got theirs from another webhook.
    roles = [role for role in info.roles if role.npus] or info.roles
    return tuple(role for role in roles if role.pods)


def _with_blocks(
    job_settings: Settings, roles: Sequence[tuple[PodSet, int, list[Json]]]
) -> tuple[Settings, dict[str, BlockSizes]]:
    """Each role comes with the NPUs of one pod, and with the metadata that has its settings. Raises UserError."""
    if not roles:
        return job_settings, {}
    # A JobSet's Jobs share their template, and there may be thousands.
    written = {id(metadatas[0]): metadatas for _, _, metadatas in roles}
    sizes = {key: BlockSizes(*settings.block_sizes(metadatas)) for key, metadatas in written.items()}
    stated = [blocks.Role(role.set_name or role.name, role.pods, npus, sizes[id(own[0])]) for role, npus, own in roles]
    resolved = [role.blocks for role in blocks.resolve(stated, job_settings)]
    if len(set(resolved)) == 1:
        return resolved[0].applied_to(job_settings), {}
    return BlockSizes().applied_to(job_settings), {
        role.name: each for (role, _, _), each in zip(roles, resolved, strict=True)
    }
