"""Small versions of the ResourceClaim controller, of the scheduler's allocator, and of the agents' ResourceSlices."""

from a5_operator.api import keys, meta
from a5_operator.fabric.ids import device_name, physical_ids
from a5_operator.kube import kinds
from tests.controller.harness.apiserver import has_ended
from tests.support import allocator


class Dra:
    def __init__(self, cluster, mesh_size=8):
        self.claim_quota = None
        """How many claims may exist."""
        self.without_slice = set()
        """Nodes whose kubelet has deleted the slice, and whose agent has yet to make it again."""
        self._api, self._mesh_size = cluster.api, mesh_size
        cluster.start(self._make_claims, kinds.POD, kinds.RESOURCE_CLAIM)
        cluster.start(self._publish_slices, kinds.NPU_NODE)

    async def _make_claims(self):
        """True while a pod lacks its claim. The garbage collector deletes the claims of pods that are gone."""
        is_refused = False
        for pod in self._api.items(kinds.POD):
            if has_ended(pod) and (claim := claim_of(self._api, pod)):
                self._api.delete(claim)
            elif "resourceClaims" in pod["spec"] and not has_ended(pod) and not claim_of(self._api, pod):
                is_refused |= not self._make_claim(pod)
        return is_refused

    def _make_claim(self, pod):
        (entry,), namespace = pod["spec"]["resourceClaims"], pod["metadata"]["namespace"]
        template = self._api.get(kinds.RESOURCE_CLAIM_TEMPLATE, entry["resourceClaimTemplateName"], namespace)
        is_full = self.claim_quota is not None and len(self._api.items(kinds.RESOURCE_CLAIM)) >= self.claim_quota
        if template is None or is_full:
            return False
        metadata = {
            "namespace": namespace,
            "generateName": f"{pod['metadata']['name']}-",
            "ownerReferences": [meta.owner_reference(pod) | {"controller": True}],
        }
        claim = self._api.create(kinds.RESOURCE_CLAIM, {"metadata": metadata, "spec": template["spec"]["spec"]})
        made = {"name": entry["name"], "resourceClaimName": claim["metadata"]["name"]}
        self._api.change(pod, {"status": {"resourceClaimStatuses": [made]}}, "status")
        return True

    async def _publish_slices(self):
        for npu_node in self._api.items(kinds.NPU_NODE):
            name, status = npu_node["metadata"]["name"], npu_node.get("status", {})
            old = self._api.get(kinds.RESOURCE_SLICE, name)
            if status.get("interface") != "DRA" or name in self.without_slice:
                if old:
                    self._api.delete(old)
                continue
            healthy = [npu["physicalId"] for npu in status["npus"] if npu["health"] == "Healthy"]
            devices = [
                {"name": device_name(npu), "attributes": {keys.MESH_ATTRIBUTE: {"int": npu - npu % self._mesh_size}}}
                for npu in healthy
            ]
            spec = {"driver": keys.DRA_DRIVER, "nodeName": name, "devices": devices}
            if old is None:
                self._api.create(kinds.RESOURCE_SLICE, {"metadata": {"name": name}, "spec": spec})
            else:
                self._api.change(old, {"spec": spec})
        return bool(self.without_slice)


def claim_of(api, pod):
    for made in pod["status"].get("resourceClaimStatuses", ()):
        return api.get(kinds.RESOURCE_CLAIM, made["resourceClaimName"], pod["metadata"]["namespace"])
    return None


def npus_of(api, pod):
    return list(physical_ids(result["device"] for result in _results(claim_of(api, pod) or {})))


def allocate(api, pod, node):
    """Whether the pod may be bound to the node. If it has a claim, that is allocated first."""
    if "resourceClaims" not in pod["spec"]:
        return True
    claim, offer = claim_of(api, pod), api.get(kinds.RESOURCE_SLICE, node)
    if not (claim and offer):
        return False
    if allocated := _results(claim):
        return allocated[0]["pool"] == node
    taken = {(each["pool"], each["device"]) for other in api.items(kinds.RESOURCE_CLAIM) for each in _results(other)}
    free = {
        device["name"]: device["attributes"][keys.MESH_ATTRIBUTE]["int"]
        for device in offer["spec"]["devices"]
        if (node, device["name"]) not in taken
    }
    if (chosen := allocator.first_fit(claim["spec"], free)) is None:
        return False
    results = [
        {"request": request, "driver": keys.DRA_DRIVER, "pool": node, "device": device}
        for request, devices in chosen.items()
        for device in devices
    ]
    consumer = {"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
    api.change(
        claim, {"status": {"allocation": {"devices": {"results": results}}, "reservedFor": [consumer]}}, "status"
    )
    return True


def _results(claim):
    return claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
