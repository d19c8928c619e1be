"""A healthy install as `a5ctl doctor` would read it, for tests to break."""

import base64
import copy
import datetime
import functools
import json

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from a5_operator import __version__
from a5_operator.api import keys, snapshot
from a5_operator.doctor import checks, install
from a5_operator.doctor.facts import COMPONENT, VERSION, Facts, Source
from a5_operator.fabric.products import Product
from a5_operator.fabric.simulation import SimulatedNode

NOW = datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC)


def ago(**time):
    return (NOW - datetime.timedelta(**time)).isoformat()


def ca_bundle(*ages):
    """A certificate of a year's life for each age in days."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    starts = [NOW - datetime.timedelta(days=age) for age in ages]
    builders = [
        x509.CertificateBuilder(name, name, key.public_key(), 1, s, s + datetime.timedelta(365)) for s in starts
    ]
    pems = [builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM) for builder in builders]
    return base64.b64encode(b"".join(pems)).decode()


def own(name, component="operator", **fields):
    labels = {COMPONENT: component, VERSION: __version__}
    return {"metadata": {"name": name, "namespace": "ops", "uid": f"uid-{name}", "labels": labels}, **fields}


def own_pod(name, component, node):
    spec = {"nodeName": node, "containers": [{"name": component, "image": "a5:1"}]}
    return own(name, component, spec=spec, status={"conditions": [{"type": "Ready", "status": "True"}]})


def rank_table(name, phase, reason, minutes=0, message="", kind="Ready", holds=False):
    condition = {"type": kind, "status": str(holds), "reason": reason, "message": message}
    return {
        "metadata": {"namespace": "team", "name": name, "uid": name, "creationTimestamp": ago(days=1)},
        "spec": {"workload": {"kind": "Job", "name": name}, "pods": 2},
        "status": {"phase": phase, "conditions": [condition | {"lastTransitionTime": ago(minutes=minutes)}]},
    }


@functools.cache
def _node(product, index):
    node, npu_node = snapshot.simulated(SimulatedNode(product=product, index=index))
    npu_node["status"]["driver"]["source"] = "dcmi"
    return json.dumps([node, npu_node])


class Install:
    def __init__(self, nodes=3, product=Product.POD_950):
        pairs = [json.loads(_node(product, index)) for index in range(nodes)]
        self.nodes, self.npu_nodes = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        self.agents = [own_pod(f"agent-{i}", "agent", node["metadata"]["name"]) for i, node in enumerate(self.nodes)]
        self.operators = [own_pod(f"operator-{number}", "operator", "control") for number in range(2)]
        template = {"metadata": {}, "spec": {"containers": [{"name": "operator", "args": []}]}}
        self.deployment = own("a5-operator", spec={"replicas": 2, "template": template}, status={"readyReplicas": 2})
        spec = {"nodeSelector": {"kubernetes.io/os": "linux"}, "containers": [{"name": "agent"}]}
        spec["tolerations"] = [{"key": keys.RESOURCE, "operator": "Exists"}]
        self.daemon_set = own("a5-operator-agent", "agent", spec={"template": {"metadata": {}, "spec": spec}})
        self.lease = {"holderIdentity": "operator-1_ab", "renewTime": ago(seconds=3), "leaseDurationSeconds": 15}
        self.hook = {"name": "pods.a5-operator.io", "clientConfig": {"caBundle": ca_bundle(400, 100)}}
        self.kubernetes, self.gaps = "v1.34.1-eks.2", {}
        denying = [own(name, spec={"policyName": name, "validationActions": ["Deny"]}) for name in install.POLICIES]
        self.objects = {source: [] for source in Source} | {
            Source.NAMESPACE: [own("ops")],
            Source.DEFINITIONS: copy.deepcopy(install.wanted_definitions()),
            Source.DEPLOYMENTS: [self.deployment],
            Source.DAEMON_SETS: [self.daemon_set],
            Source.OWN_PODS: self.agents + self.operators,
            Source.LEASES: [own("a5-operator", spec=self.lease)],
            Source.MUTATING: [own(keys.WEBHOOK, webhooks=[self.hook])],
            Source.VALIDATING: [own(keys.WEBHOOK, webhooks=[self.hook])],
            Source.POLICIES: [own(name) for name in install.POLICIES],
            Source.BINDINGS: denying,
            Source.NODES: self.nodes,
            Source.NPU_NODES: self.npu_nodes,
        }

    def __getitem__(self, source):
        return self.objects[source]

    def facts(self):
        return Facts(int(NOW.timestamp()), self.kubernetes, "ops", self.objects, self.gaps)

    def report(self):
        return checks.examine(self.facts())
