"""The agent's settings, which the chart writes into a ConfigMap."""

from typing import Any, Literal

import pydantic
from pydantic.alias_generators import to_camel

from a5_operator import documents
from a5_operator.drivers.choice import DriverName
from a5_operator.fabric.nics import NicMapping
from a5_operator.fabric.simulation import SimulatedCluster


class DraConfig(documents.Lenient):
    model_config = pydantic.ConfigDict(validate_by_name=True, extra="forbid")

    default: bool = False
    runtime_has_cdi: bool = pydantic.Field(False, alias="runtimeHasCDI")
    kubelet_root: str = pydantic.Field("/var/lib/kubelet", alias="kubeletRoot")


class SharingConfig(documents.Lenient):
    model_config = pydantic.ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="forbid", frozen=True)

    shares_per_npu: int = pydantic.Field(4, ge=2, le=32)
    reserved_memory_mib: int = pydantic.Field(2048, ge=0, alias="reservedMemoryMiB")
    library: str = ""
    policy: Literal["fixed-share", "elastic", "best-effort"] = "elastic"

    @property
    def level(self) -> Literal["Counted", "Limited"]:
        return "Limited" if self.library else "Counted"


class Config(documents.Lenient):
    """The chart's values.yaml explains each setting. All paths are paths on the host."""

    model_config = pydantic.ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="forbid")

    driver: DriverName = "auto"
    state_directory: str = "/var/lib/a5-operator"
    poll_seconds: float = pydantic.Field(10, gt=0)
    hold_seconds: float = pydantic.Field(20, gt=0, le=28)
    driver_mounts: tuple[str, ...] = ()
    driver_libraries: tuple[str, ...] = ()
    network_probes: bool = False
    health: dict[str, Any] | None = None
    """`health.policy` parses this, so that a wrong value is reported and does not stop the agent."""
    dra: DraConfig | None = None
    """It is absent unless DRA is enabled."""
    roce: NicMapping | None = None
    metrics_port: int = pydantic.Field(0, ge=0, le=65535)
    """The port of /healthz, /readyz and /metrics. With 0, the agent does not listen."""
    sharing: SharingConfig | None = None
    """None while sharing is turned off."""
    simulate: SimulatedCluster | None = None
