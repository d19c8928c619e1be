"""Decides through which interface the node offers whole NPUs.

The scheduler counts claims and huawei.com/npu apart, so a node that offered both would give each NPU out twice.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from a5_operator.agent.config import DraConfig
from a5_operator.api import keys, meta, npunode
from a5_operator.api.meta import Condition
from a5_operator.api.npunode import Interface
from a5_operator.api.reasons import Reason
from a5_operator.errors import listed, quoted

_LABEL_VALUES = {"dra": Interface.DRA, "deviceplugin": Interface.DEVICE_PLUGIN}
_NAMES = {Interface.DRA: "DRA", Interface.DEVICE_PLUGIN: "the device plugin"}
_RUNTIME_WITH_CDI = re.compile(r"cri-o://|containerd://v?([2-9]|[1-9][0-9]+)\.")
_MAX_NAMED_PODS = 3


class Offer(NamedTuple):
    interface: Interface
    condition: Condition
    """The NPUNode's condition InterfaceReady."""


def chosen(labels: Mapping[str, str], config: DraConfig) -> Interface | None:
    """Returns the interface that the administrator has chosen for the node, or None if its label is wrong."""
    if keys.INTERFACE not in labels:
        return Interface.DRA if config.default else Interface.DEVICE_PLUGIN
    return _LABEL_VALUES.get(re.sub("[-_.]", "", labels[keys.INTERFACE].lower()))


def of(interface: Interface) -> Offer:
    message = f"New pods get whole NPUs through {_NAMES[interface]}."
    return Offer(interface, meta.condition(npunode.INTERFACE_READY, True, Reason.SERVING, message))


def despite_label(interface: Interface, value: str) -> Offer:
    message = (
        f"The Node's label {keys.INTERFACE} must be dra or device-plugin, found {quoted(value)}. "
        f"The node stays with {_NAMES[interface]}."
    )
    return Offer(interface, meta.condition(npunode.INTERFACE_READY, False, Reason.BAD_SETTING, message))


def without_dra(labels: Mapping[str, str]) -> Offer | None:
    """Returns None unless the Node's label asks for what an agent without DRA cannot give."""
    if chosen(labels, DraConfig()) is Interface.DEVICE_PLUGIN:
        return None
    message = (
        f"The Node's label {keys.INTERFACE} is {quoted(labels[keys.INTERFACE])}, and has no effect without the chart "
        "value dra.enabled. The node stays with the device plugin."
    )
    return Offer(Interface.DEVICE_PLUGIN, meta.condition(npunode.INTERFACE_READY, False, Reason.BAD_SETTING, message))


def nothing(reason: Reason, message: str) -> Offer:
    return Offer(Interface.NONE, meta.condition(npunode.INTERFACE_READY, False, reason, message))


def switching(wanted: Interface, holders: Collection[str]) -> Offer:
    """`holders` names the pods that have NPUs through the other interface."""
    other = _NAMES[Interface.DEVICE_PLUGIN if wanted is Interface.DRA else Interface.DRA]
    pods = listed(sorted(holders), _MAX_NAMED_PODS)
    cause = (
        f"these pods, which have NPUs through {other}, have ended: {pods}. Wait for them, or drain the node."
        if holders
        else f"the scheduler no longer sees the NPUs of {other}."
    )
    return nothing(Reason.SWITCHING, f"The node offers no NPUs, and changes to {_NAMES[wanted]} once {cause}")


def runtime_refusal(runtime: str, config: DraConfig) -> Offer | None:
    """A runtime that ignores CDI starts the container without an error, and with neither NPUs nor table."""
    if config.runtime_has_cdi or _RUNTIME_WITH_CDI.match(runtime):
        return None
    return nothing(
        Reason.RUNTIME_WITHOUT_CDI,
        f"The container runtime {quoted(runtime)} may ignore CDI, and would start containers without their NPUs. "
        "Use containerd 2 or CRI-O. With containerd 1.7.2 or later, you can instead set enable_cdi = true in its "
        f"configuration, and the chart value dra.runtimeHasCDI. Or label the Node {keys.INTERFACE}=device-plugin.",
    )
