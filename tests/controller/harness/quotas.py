"""The API server's ResourceQuota admission, for whole numbers and the scope PriorityClass with In."""

from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError
from tests.controller.harness.apiserver import has_ended


def admit(api, pod):
    namespace = pod["metadata"]["namespace"]
    for quota in api.items(kinds.RESOURCE_QUOTA, namespace):
        if _is_in_scope(pod, quota):
            others = [each for each in api.items(kinds.POD, namespace) if _is_in_scope(each, quota)]
            for resource, hard in quota["spec"]["hard"].items():
                counted = [each for each in others if resource == "count/pods" or not has_ended(each)]
                if _usage(pod, resource) and sum(_usage(each, resource) for each in (pod, *counted)) > int(hard):
                    raise ApiError(403, f"exceeded quota: {quota['metadata']['name']}")


def _is_in_scope(pod, quota):
    terms = quota["spec"].get("scopeSelector", {}).get("matchExpressions", ())
    return all(pod["spec"].get("priorityClassName") in term["values"] for term in terms)


def _usage(pod, resource):
    if resource in ("pods", "count/pods"):
        return 1
    name = resource.partition(".")[2]
    return sum(int(each["resources"].get("limits", {}).get(name, 0)) for each in pod["spec"]["containers"])
