"""Checks the objects through which the scheduler finds the NPUs of DRA nodes."""

from collections.abc import Iterator

from a5_operator.api import keys
from a5_operator.api.npunode import Interface
from a5_operator.doctor.facts import Facts, Source
from a5_operator.doctor.findings import Severity, Symptom
from a5_operator.errors import counted


def device_class(facts: Facts) -> Iterator[Symptom]:
    if Source.DEVICE_CLASSES not in facts.objects:
        return
    if (found := facts.named(Source.DEVICE_CLASSES, keys.DRA_DRIVER)) is None:
        fix = "Run `helm upgrade` with dra.enabled=true. It needs Kubernetes 1.34 or newer."
        yield Symptom(Severity.ERROR, "The DeviceClass is missing, so no claim gets NPUs.", fix, keys.DRA_DRIVER)
        return
    interfaces = {status.interface or Interface.DEVICE_PLUGIN for _, status in facts.reports if status.npus}
    if Interface.DRA in interfaces and Interface.DEVICE_PLUGIN not in interfaces:
        # The API server drops the class's mapping where its feature gate is off, and the planner never relies on it.
        pods = "labelled pod" if found["spec"].get("extendedResourceName") == keys.RESOURCE else "pod"
        problem = f"No node uses the device plugin, so a {pods} that asks for {keys.RESOURCE} waits."
        fix = f"Give such pods a claim, or: kubectl label --overwrite node NODE {keys.INTERFACE}=device-plugin"
        yield Symptom(Severity.NOTE, problem, fix)


def slices(facts: Facts) -> Iterator[Symptom]:
    if Source.RESOURCE_SLICES not in facts.objects:
        return
    specs = (body["spec"] for body in facts[Source.RESOURCE_SLICES])
    offered = {spec.get("nodeName"): len(spec.get("devices") or ()) for spec in specs}
    fix = f"If this lasts a minute, read its agent's log: kubectl -n {facts.namespace} logs POD"
    for node, status in facts.reports:
        if status.interface is not Interface.DRA or status.problem:
            continue
        if status.usable_npus and node.name not in offered:
            yield Symptom(Severity.ERROR, "A DRA node has no ResourceSlice, so no claim gets its NPUs.", fix, node.name)
        elif offered.get(node.name, 0) != status.usable_npus:
            detail = f"{counted(offered[node.name], 'device')}, {status.usable_npus} healthy and not shared"
            problem = "The ResourceSlice and the NPUNode count different NPUs."
            yield Symptom(Severity.WARNING, problem, fix, node.name, detail)
