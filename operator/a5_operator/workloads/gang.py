"""What a workload asks for, whatever its kind."""

from dataclasses import dataclass

from a5_operator.api.meta import Json
from a5_operator.api.ranktable import MAX_PODS
from a5_operator.api.settings import Settings
from a5_operator.errors import UserError
from a5_operator.workloads import mindcluster, settings
from a5_operator.workloads.shape import Adapter, Role, Shape


@dataclass(frozen=True)
class Gang:
    kind: str
    namespace: str
    name: str
    """The workload's."""
    table: str
    created: str
    shape: Shape
    roles: tuple[Role, ...]
    """Those that take ranks, in the order of their ranks."""
    size: int
    settings: Settings
    problem: str | None
    """Why this workload can never form a gang, and the fix."""

    @property
    def suspended(self) -> bool:
        return self.shape.suspended or not self.size


def of(adapter: Adapter, workload: Json, part: str | None = None, name: str = "", table: str = "") -> Gang:
    """A malformed workload gives a gang with a problem."""
    metadata, shape, wishes = workload["metadata"], Shape(()), Settings()
    try:
        shape = adapter.shape(workload, part)
        wishes = settings.of([*(role.template["metadata"] for role in _ranked(shape)), metadata])
        problem = obstacle(shape, metadata)
        if problem is None:
            _check_blocks(_ranked(shape), wishes)
    except UserError as error:
        problem = f"{error}."
    roles = _ranked(shape)
    return Gang(
        kind=adapter.kind,
        namespace=metadata.get("namespace", ""),
        name=name or metadata.get("name", ""),
        table=table,
        created=metadata.get("creationTimestamp") or "",
        shape=shape,
        roles=roles,
        size=sum(role.pods for role in roles),
        settings=wishes,
        problem=problem,
    )


def obstacle(shape: Shape, metadata: Json) -> str | None:
    roles = _ranked(shape)
    if (size := sum(role.pods for role in roles)) > MAX_PODS:
        return f"It has {size:,} pods with NPUs, and a gang can have {MAX_PODS:,} pods. Give each pod more NPUs."
    return mindcluster.unsupported([role.template for role in roles], metadata) or shape.problem


def _ranked(shape: Shape) -> tuple[Role, ...]:
    # Where no template has NPUs, the pods got theirs from another webhook.
    roles = [role for role in shape.roles if role.npus] or shape.roles
    return tuple(role for role in roles if role.pods)


def _check_blocks(roles: tuple[Role, ...], wishes: Settings) -> None:
    sizes = sorted({role.npus for role in roles})
    if len(sizes) > 1 and max(wishes.super_pod_block or 0, wishes.rack_block or 0) > sizes[0]:
        raise UserError(
            f"Blocks are whole pods of one size, and the roles ask for {sizes[0]} and {sizes[-1]} NPUs. "
            "Make them equal, or remove the block sizes"
        )
    if any(sizes):
        wishes.check_blocks(sum(role.pods for role in roles), sizes[-1])
