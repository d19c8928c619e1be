"""Makes a small cluster and a gang with mixed constraints from a seed, as plain manifests."""

import copy
import functools
import random
from dataclasses import dataclass

import orjson
import yaml

from a5_operator.api import keys, snapshot
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode

HOME = "differential-a"
NAMESPACES = {HOME: {"team": "red"}, "differential-b": {"team": "red"}, "differential-c": {"team": "blue"}}
OURS = "differential.test/seed"
"""The label of all objects that are in no namespace."""

_HOSTNAME, _ZONE, _REGION = "kubernetes.io/hostname", "topology.kubernetes.io/zone", "topology.kubernetes.io/region"
_ROW, _DISK, _GENERATION = "example.com/row", "example.com/disk", "example.com/generation"
_NODE_LABELS = {_ZONE: ("z0", "z1", "z2"), _ROW: ("r0", "r1"), _DISK: ("ssd", "hdd"), _GENERATION: ("2", "9", "10")}
_TOPOLOGY_KEYS = (_HOSTNAME, _ZONE, _ROW, keys.RACK_LABEL)
_APPS = ("train", "cache", "web")
_KINDS = {"nodes": 2, "taints": 2, "resources": 2, "ports": 2, "volumes": 5}
_KINDS |= {"affinity": 3, "anti-affinity": 3, "others' anti-affinity": 3, "spread": 6}
"""The kinds of constraint, with their weights."""
_CORDON = "node.kubernetes.io/unschedulable"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_GRACE_SECONDS = 3600


def marker(node):
    """A resource that only this node has. Unlike node affinity, a request for it leaves topology spread as it is."""
    return f"differential.test/{node}"


@dataclass(frozen=True)
class Resident:
    """A pod that is on its node before the gang comes."""

    pod: dict
    labelled: bool
    state: str
    """running, terminating or finished."""


@dataclass(frozen=True)
class Scenario:
    seed: int
    name: str
    nodes: list
    npu_nodes: list
    residents: list
    storage: list
    """StorageClasses, PersistentVolumes and PersistentVolumeClaims."""
    twins: list
    """The gang's pods without anything of ours."""

    @property
    def table(self):
        return f"{self.name}.podgroup" if len(self.twins) > 1 else f"{self.name}-0.pod"

    @property
    def gang(self):
        pods = copy.deepcopy(self.twins)
        for index, pod in enumerate(pods):
            metadata = pod["metadata"]
            metadata["name"] = f"{self.name}-{index}"
            metadata["labels"][keys.MANAGED] = "true"
            if len(pods) > 1:
                metadata["labels"] |= {keys.POD_GROUP: self.name, keys.INDEX: str(index)}
                metadata["annotations"] = {keys.PODS: str(len(pods))}
        return pods

    def manifest(self):
        """All objects as YAML. A comment gives each step that `kubectl create` does not take."""
        spaces = [_object("Namespace", name, labels=labels) for name, labels in NAMESPACES.items()]
        parts = [("", body) for body in (*spaces, *self.nodes)]
        for body in self.npu_nodes:
            parts.append(("Then write its status, which is that of a healthy simulated node.", body | {"status": {}}))
        parts += [("", body) for body in self.storage]
        for each in self.residents:
            steps = [f"Then label it {keys.MANAGED}=true."] * each.labelled
            steps += {"terminating": ["Then delete it."], "finished": ["Then make it Succeeded."]}.get(each.state, [])
            parts.append((" ".join(steps), each.pod))
        parts += [("A pod of the gang.", pod) for pod in self.gang]
        return "".join(
            f"---{note and ' # '}{note}\n{yaml.safe_dump(body, default_flow_style=None, sort_keys=False, width=120)}"
            for note, body in parts
        )


def of(seed, attempt=0):
    """Two attempts differ only in names. Nodes are new each time, so the operator remembers no pods on them."""
    return _Maker(seed, attempt).scenario()


def _simulated(name, index, rack_nodes):
    """A Node and its NPUNode. Inventing hardware is slow, so seeds use the same under other names."""
    usual_name, text = _hardware(index, rack_nodes)
    return orjson.loads(text.replace(usual_name, name))


@functools.cache
def _hardware(index, rack_nodes):
    node = SimulatedNode(product=Product.POD_950, index=index, rack_nodes=rack_nodes)
    return node.name, orjson.dumps(snapshot.simulated(node)).decode()


def _object(kind, name, namespace=None, labels=None, api_version="v1", **fields):
    metadata = {"name": name, "labels": dict(labels or {})} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def _requirement(key, operator, *values):
    return {"key": key, "operator": operator} | ({"values": list(values)} if values else {})


class _Maker:
    def __init__(self, seed, attempt):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.seed, self.name = seed, f"seed-{seed}{'-again' * attempt}"
        self.size = self.pick((2, 2, 3, 4)) if seed % 2 else 1
        count, self.rack_nodes = self.random.randint(2, 4) + self.size // 2, self.pick((1, 2, 2))
        self.names = [f"{self.name}-node-{index}" for index in range(count)]
        self.storage = []
        # With every kind of constraint at once nearly all gangs would be refused, so a seed has a few.
        count = self.pick((1, 2, 2, 3, 4) if self.size == 1 else (1, 1, 2))
        self.kinds = set(self.random.choices(list(_KINDS), _KINDS.values(), k=count))

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, make, *counts):
        return [make() for _ in range(self.pick(counts))]

    def scenario(self):
        simulated = [_simulated(name, index, self.rack_nodes) for index, name in enumerate(self.names)]
        plain = [snapshot.bare_node(f"{self.name}-cpu-{index}") for index in range(self.pick((0, 1, 1, 2)))]
        nodes = [self.node(body) for body in (*(node for node, _ in simulated), *plain)]
        npu_nodes = [body for _, body in simulated]
        for body in (*nodes, *npu_nodes):
            body["metadata"].setdefault("labels", {})[OURS] = str(self.seed)
        residents = [each for node in nodes for each in self.residents(node["metadata"]["name"])]
        twins = self.twins()
        return Scenario(self.seed, self.name, nodes, npu_nodes, residents, self.storage, twins)

    # Nodes

    def node(self, body):
        name, labels, spec = body["metadata"]["name"], body["metadata"]["labels"], body["spec"]
        labels |= {key: self.pick(values) for key, values in _NODE_LABELS.items() if self.chance(0.88)}
        if self.chance(0.3):
            labels[_REGION] = self.pick(("east", "west"))
        for field in ("capacity", "allocatable"):
            body["status"][field][marker(name)] = "8"
        rate = 0.4 if "taints" in self.kinds else 0.15 if "spread" in self.kinds else 0
        taints = [self.taint(key) for key in ("dedicated", "burn-in") if self.chance(rate)]
        if name in self.names and self.chance(rate * 0.8):
            spec["unschedulable"] = True
            # The node lifecycle controller adds this taint a moment after the cordon.
            taints += [{"key": _CORDON, "effect": "NoSchedule"}] * self.chance(0.6)
        if taints:
            spec["taints"] = taints
        return body

    def taint(self, key):
        effect = self.pick(("NoSchedule", "NoSchedule", "NoExecute", "PreferNoSchedule"))
        return {"key": key, "value": self.pick(("red", "blue")), "effect": effect}

    def toleration(self):
        if self.chance(0.1):
            return {"operator": "Exists"} | self.pick(({}, {"effect": "NoSchedule"}))
        key = self.pick(("dedicated", "burn-in", _CORDON))
        how = {"value": self.pick(("red", "blue"))} if self.chance(0.4) else {"operator": "Exists"}
        return {"key": key} | how | self.pick(({}, {}, {"effect": "NoSchedule"}, {"effect": "NoExecute"}))

    def node_requirement(self):
        key = self.pick(list(_NODE_LABELS))
        operator = self.pick(("In", "In", "NotIn", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"))
        if operator in ("Gt", "Lt"):
            return _requirement(_GENERATION, operator, self.pick(("2", "9", "10")))
        values = self.random.sample(_NODE_LABELS[key], self.pick((1, 2))) if operator.endswith("In") else ()
        return _requirement(key, operator, *values)

    def node_term(self):
        term = {}
        if self.chance(0.85):
            term["matchExpressions"] = self.some(self.node_requirement, 1, 1, 2)
        if self.chance(0.2):
            term["matchFields"] = [_requirement("metadata.name", self.pick(("In", "NotIn")), self.pick(self.names))]
        return term

    # Pods

    def pod(self, name, namespace, app, npus):
        labels = {"app": app} | ({"version": self.pick(("v1", "v2"))} if self.chance(0.8) else {})
        container = {"name": "main", "image": "none", "command": ["true"], "resources": {}}
        if npus:
            container["resources"]["limits"] = {keys.RESOURCE: str(npus)}
        spec = {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": _GRACE_SECONDS}
        return _object("Pod", name, namespace, labels, spec=spec)

    def add_containers(self, spec):
        """Gives the pod requests and host ports, in its container, a sidecar or an init container."""
        extra = [{"name": "sidecar", "restartPolicy": "Always"}, {"name": "init"}]
        extra = [each | {"image": "none"} for each in self.random.sample(extra, 2) if self.chance(0.35)]
        ports = self.random.sample([(number, protocol) for number in (9000, 9001) for protocol in ("TCP", "UDP")], 4)
        ports.sort(key=lambda port: port != (9000, "TCP") and self.chance(0.8))
        whole_pod = "resources" in self.kinds and self.chance(0.15)
        if whole_pod:
            spec["resources"] = {"requests": self.requests()}
        for container in self.random.sample([*spec["containers"], *extra], len(extra) + 1):
            if "resources" in self.kinds and not whole_pod and self.chance(0.8):
                container.setdefault("resources", {})[self.pick(("requests", "requests", "limits"))] = (
                    self.requests() | container.get("resources", {}).get("limits", {})
                )
            if "ports" in self.kinds and self.chance(0.75):
                number, protocol = ports.pop(0)
                address = self.pick(({}, {}, {"hostIP": "0.0.0.0"}, {"hostIP": "127.0.0.2"}, {"hostIP": "127.0.0.3"}))
                container["ports"] = [{"containerPort": number, "hostPort": number, "protocol": protocol} | address]
        if extra and self.kinds & {"resources", "ports"}:
            spec["initContainers"] = extra

    def requests(self):
        """A node has 192 CPUs and 1536Gi, so some sums fit exactly and some miss by the least amount."""
        amounts = {"cpu": ("32", "64", "96", "96001m"), "memory": ("256Gi", "512Gi", "768Gi", "825G")}
        return {name: self.pick(amounts[name]) for name in self.pick((["cpu"], ["memory"], ["cpu", "memory"]))}

    def residents(self, node):
        has_npus, free = node in self.names, 8
        counts = (0, 1, 2, 3) if "spread" in self.kinds else (0, 1, 1, 2)
        for number in range(self.pick(counts)):
            npus = min(self.pick((0, 0, 0, 1, 2, 4)), free) if has_npus else 0
            free -= npus
            namespace = self.pick((HOME, HOME, HOME, *NAMESPACES))
            pod = self.pod(f"on-{node}-{number}", namespace, self.pick((*_APPS, "train", "train")), npus)
            spec = pod["spec"]
            spec["nodeName"] = node
            if has_npus:
                self.add_containers(spec)
            if "others' anti-affinity" in self.kinds and self.chance(0.5):
                spec["affinity"] = {"podAntiAffinity": {_REQUIRED: self.some(self.pod_term, 1, 1, 2)}}
            elif self.chance(0.1):  # The scheduler only scores these.
                soft = {"podAntiAffinity": {_PREFERRED: [self.weighted_term()]}}
                spec["affinity"] = self.pick((soft, {"podAffinity": {_REQUIRED: [self.pod_term()]}}))
            yield Resident(
                pod, self.chance(0.25), self.pick((*["running"] * 7, "terminating", "terminating", "finished"))
            )

    def selector(self):
        if self.chance(0.06):
            return self.pick(({}, {"labelSelector": {}}))
        if self.chance(0.65):
            return {"labelSelector": {"matchLabels": {"app": self.pick((*_APPS, *["train"] * 4))}}}
        operator = self.pick(("In", "In", "NotIn", "Exists", "DoesNotExist"))
        values = self.random.sample(_APPS, 2) if operator.endswith("In") else ()
        key = "app" if values or operator == "Exists" else "tier"
        return {"labelSelector": {"matchExpressions": [_requirement(key, operator, *values)]}}

    def pod_term(self):
        term = {"topologyKey": self.pick(_TOPOLOGY_KEYS)} | self.selector()
        if self.chance(0.25):
            term["namespaces"] = self.random.sample(list(NAMESPACES), self.pick((1, 2)))
        if self.chance(0.3):
            term["namespaceSelector"] = self.pick(({}, *({"matchLabels": {"team": team}} for team in ("red", "blue"))))
        if "labelSelector" in term and self.chance(0.3):
            term[self.pick(("matchLabelKeys", "mismatchLabelKeys"))] = ["version"]
        return term

    def weighted_term(self):
        return {"weight": self.random.randint(1, 100), "podAffinityTerm": self.pod_term()}

    def spread(self, key, hard):
        constraint = {"topologyKey": key, "maxSkew": self.pick((1, 1, 1, 2))} | self.selector()
        constraint["whenUnsatisfiable"] = "DoNotSchedule" if hard else "ScheduleAnyway"
        if hard and self.chance(0.3):
            constraint["minDomains"] = self.pick((2, 2, 3, 4))
        for policy in ("nodeAffinityPolicy", "nodeTaintsPolicy"):
            if self.chance(0.4):
                constraint[policy] = self.pick(("Honor", "Ignore"))
        if "labelSelector" in constraint and self.chance(0.2):
            constraint["matchLabelKeys"] = ["version"]
        return constraint

    def role(self):
        npus = self.pick((1, 2, 2, 4, 4, 8))
        pod = self.pod("", HOME, self.pick(("train", "train", "train", "cache")), npus)
        spec, affinity = pod["spec"], {"nodeAffinity": {}, "podAffinity": {}, "podAntiAffinity": {}}
        self.add_containers(spec)
        if "nodes" in self.kinds or ("spread" in self.kinds and self.chance(0.25)):
            if selects := self.chance(0.35):
                key = self.pick((_DISK, _ROW))
                spec["nodeSelector"] = {key: self.pick(_NODE_LABELS[key])}
            if not selects or self.chance(0.3):
                affinity["nodeAffinity"][_REQUIRED] = {"nodeSelectorTerms": self.some(self.node_term, 1, 2, 2)}
        if self.kinds & {"taints", "spread"}:
            spec["tolerations"] = self.some(self.toleration, 0, 1, 2, 3)
        for kind, field in (("affinity", "podAffinity"), ("anti-affinity", "podAntiAffinity")):
            if kind in self.kinds:
                affinity[field][_REQUIRED] = self.some(self.pod_term, 1, 1, 1, 2)
            if self.chance(0.15):
                affinity[field][_PREFERRED] = self.some(self.weighted_term, 1, 2)
        if self.chance(0.2):
            preference = {"matchExpressions": [self.node_requirement()]}
            affinity["nodeAffinity"][_PREFERRED] = [{"weight": self.random.randint(1, 100), "preference": preference}]
        hard = self.random.sample(_TOPOLOGY_KEYS, self.pick((1, 1, 2))) if "spread" in self.kinds else []
        soft = [self.pick(_TOPOLOGY_KEYS)] * self.chance(0.2)
        if spread := [*(self.spread(key, True) for key in hard), *(self.spread(key, False) for key in soft)]:
            spec["topologySpreadConstraints"] = spread
        if affinity := {field: terms for field, terms in affinity.items() if terms}:
            spec["affinity"] = affinity
        return pod

    def twins(self):
        first = self.role()
        other = self.role() if self.size > 1 and self.chance(0.4) else first
        pods = [copy.deepcopy(role) for role in (first, *[other] * (self.size - 1))]
        for index, pod in enumerate(pods):
            pod["metadata"]["name"] = f"{self.name}-twin-{index}"
        for number in range(self.pick((1, 2)) if "volumes" in self.kinds else 0):
            make = self.pick((self.claim_with_affinity, self.claim_with_zone, *[self.unbound_claim] * 3))
            shared = make() if self.chance(0.4) else None
            for pod in pods:
                volume = {"name": f"data-{number}", "persistentVolumeClaim": {"claimName": shared or make()}}
                pod["spec"].setdefault("volumes", []).append(volume)
        return pods

    # Volumes

    def volume(self, storage_class, size, labels=None, term=None):
        spec = {"capacity": {"storage": size}, "accessModes": ["ReadWriteOnce"], "storageClassName": storage_class}
        if term:
            spec |= {"local": {"path": "/data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": term}}}
        else:
            spec["hostPath"] = {"path": "/data"}
        name = f"{self.name}-volume-{len(self.storage)}"
        self.storage.append(_object("PersistentVolume", name, None, {OURS: str(self.seed)} | (labels or {}), spec=spec))
        return self.storage[-1]

    def claim(self, storage_class, size, **fields):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
        spec |= {"storageClassName": storage_class, **fields}
        name = f"{self.name}-claim-{len(self.storage)}"
        self.storage.append(_object("PersistentVolumeClaim", name, HOME, spec=spec))
        return name

    def on_host(self, name):
        return {"matchExpressions": [_requirement(_HOSTNAME, "In", name)]}

    def claim_with_affinity(self):
        def term():
            by_label = {"matchExpressions": [self.node_requirement()]}
            return self.pick((by_label, self.on_host(self.pick(self.names))))

        return self.claim("", "1Gi", volumeName=self.volume("", "1Gi", term=self.some(term, 1, 2))["metadata"]["name"])

    def claim_with_zone(self):
        key = self.pick((_ZONE, _ZONE, "failure-domain.beta.kubernetes.io/zone"))
        labels = {key: "__".join(self.random.sample(_NODE_LABELS[_ZONE], self.pick((1, 2))))}
        labels |= {_REGION: "east"} if self.chance(0.1) else {}
        return self.claim("", "1Gi", volumeName=self.volume("", "1Gi", labels)["metadata"]["name"])

    def unbound_claim(self):
        """All of a seed's claims that wait for their first consumer compete for one set of local volumes."""
        name = f"{self.name}-local"
        if not any(body["kind"] == "StorageClass" for body in self.storage):
            fields = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
            self.storage.append(
                _object("StorageClass", name, None, {OURS: str(self.seed)}, "storage.k8s.io/v1", **fields)
            )
            for node in self.names:
                for _ in range(self.pick((0, 1, 1, 2))):
                    labels = {"speed": self.pick(("fast", "slow"))}
                    spec = self.volume(name, self.pick(("5Gi", "20Gi", "20Gi")), labels, [self.on_host(node)])["spec"]
                    spec |= self.pick((*[{}] * 8, {"volumeMode": "Block"}, {"accessModes": ["ReadOnlyMany"]}))
        fields = {"selector": {"matchLabels": {"speed": "fast"}}} if self.chance(0.15) else {}
        return self.claim(name, self.pick(("5Gi", "10Gi")), **fields)
