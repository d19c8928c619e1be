"""Writes what follows from the chart: its schema, its defaults as a file, and the manifests in deploy/."""

import asyncio
import json
import subprocess
from pathlib import Path
from typing import Any

import yaml

from a5_operator.fabric.products import Product
from a5_operator.sandbox import programs

ROOT = Path(__file__).parents[1]
CHART = ROOT / "charts/a5-operator"
Schema = dict[str, Any]

_NAMESPACE = """\
# Made from the chart by `make generate`. Set the image in kustomization.yaml.
apiVersion: v1
kind: Namespace
metadata:
  name: a5-operator
  labels:
    # For the agent.
    pod-security.kubernetes.io/enforce: privileged
"""
_CLAIM_TEMPLATES = """\
# Made from the chart by `make generate`. Each template keeps each of its requests in one mesh.
# Apply them in a job's namespace, or have the chart make them there with the value dra.templateNamespaces.
"""


def _number(least: float = 0, most: float | None = None, whole: bool = True) -> Schema:
    """A number in quotes counts too."""
    kind, pattern = ("integer", r"^[0-9]+$") if whole else ("number", r"^[0-9]*\.?[0-9]+$")
    return {"type": [kind, "string"], "pattern": pattern, "minimum": least} | ({"maximum": most} if most else {})


_OPEN: Schema = {"type": "object"}
_PATH: Schema = {"type": "string", "pattern": "^/"}
_LABELS: Schema = {"type": "object", "additionalProperties": {"type": "string"}}
_SELECTOR: Schema = {
    "type": "object",
    "additionalProperties": False,
    "properties": {"matchLabels": _OPEN, "matchExpressions": {"type": "array"}},
}
# What a default alone does not tell. A key without a dot holds in every section.
_RULES: dict[str, Schema] = {
    "resources": _OPEN,
    "nodeSelector": _LABELS,
    "labels": _LABELS,
    "namespaceSelector": _SELECTOR,
    "webhookPort": _number(1, 65535),
    "healthPort": _number(1, 65535),
    "metricsPort": _number(0, 65535),
    "image.tag": {"type": ["string", "number"]},
    "image.digest": {"type": "string", "pattern": "^(sha256:[0-9a-f]{64})?$"},
    "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "simulate.product": {"enum": ["", *map(str, Product)]},
    "operator.leaseSeconds": _number(3, 3600),
    "operator.certificateDays": _number(0.0001, 3650, whole=False),
    "operator.bindSeconds": _number(1),
    "operator.reservationSeconds": _number(0, 31_536_000),
    "operator.maxFailedPercent": _number(0, 100),
    "agent.driver": {"enum": ["auto", "dcmi", "rootinfo", "simulated"]},
    "agent.maxUnavailable": {"type": ["integer", "string"], "pattern": "^[1-9][0-9]*%?$", "minimum": 1},
    "agent.kubeletRoot": _PATH,
    "agent.stateDirectory": _PATH,
    "agent.pollSeconds": _number(0.01, whole=False),
    "agent.heartbeatSeconds": _number(1, 3600),
    "agent.holdSeconds": _number(0.01, 28, whole=False),
    "dra.cdiDirectory": _PATH,
    "dra.templateNamespaces": {
        "type": "array",
        "uniqueItems": True,
        "items": {"type": ["string", "integer"], "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"},
    },
    "sharing.sharesPerNpu": _number(2, 32),
    "sharing.library": {"type": "string", "pattern": "^(/.*[^/])?$"},
    "sharing.policy": {"enum": ["fixed-share", "elastic", "best-effort"]},
    "networkProbes.periodSeconds": _number(whole=False),
    "certManager.issuerRef": {
        "type": "object",
        "additionalProperties": False,
        "properties": {key: {"type": "string"} for key in ("name", "kind", "group")},
    },
    "installCheck.seconds": _number(1),
    "logs.format": {"enum": ["json", "text"]},
    "logs.level": {"enum": ["debug", "info", "warning"]},
    # The agents check these, so that a wrong one shows on each NPUNode and stops nothing.
    "health": _OPEN,
    "roce": _OPEN,
}


def _schema(default: object, path: str) -> Schema:
    if rule := _RULES.get(path) or _RULES.get(path.rpartition(".")[2]):
        return rule
    if isinstance(default, dict) and default:
        properties = {key: _schema(value, f"{path}.{key}".lstrip(".")) for key, value in default.items()}
        return {"type": "object", "additionalProperties": False, "properties": properties}
    if type(default) is int:
        return _number()
    return {"type": {bool: "boolean", str: "string", list: "array", dict: "object"}[type(default)]}


def values_files() -> dict[Path, str]:
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | _schema(values, "")
    schema["properties"] |= {"global": _OPEN, "enabled": {"type": "boolean"}}  # A parent chart passes these down.
    files = {"values.schema.json": schema, "files/defaults.json": values}
    return {CHART / name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}


def manifests(helm: Path) -> dict[Path, str]:
    command: list[str | Path] = [helm, "template", "a5-operator", CHART, "--namespace=a5-operator", "--no-hooks"]
    rendered = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    kept = (line for line in rendered.splitlines(keepends=True) if "app.kubernetes.io/managed-by:" not in line)
    claim_templates = _CLAIM_TEMPLATES + yaml.safe_dump_all(_claim_templates(command), sort_keys=False)
    return {
        ROOT / "deploy/install.yaml": _NAMESPACE + "".join(kept),
        ROOT / "deploy/examples/claims/templates.yaml": claim_templates,
    }


def _claim_templates(command: list[str | Path]) -> list[dict[str, Any]]:
    """Returns the chart's ResourceClaimTemplates, for any namespace."""
    values = ["--set=dra.enabled=true,dra.templateNamespaces={default}", "--show-only=templates/dra.yaml"]
    rendered = subprocess.run([*command, *values], check=True, stdout=subprocess.PIPE, text=True).stdout
    templates = (each for each in yaml.safe_load_all(rendered) if each["kind"] == "ResourceClaimTemplate")
    return [each | {"metadata": {"name": each["metadata"]["name"]}} for each in templates]


def _write(files: dict[Path, str]) -> None:
    for path, text in files.items():
        path.write_text(text)


if __name__ == "__main__":
    _write(values_files())
    _write(manifests(asyncio.run(programs.ensure(print)) / "helm"))
