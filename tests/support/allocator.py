"""kube-scheduler's allocator for claims, by brute force. It shares no code with the planner's prediction."""

import itertools

from a5_operator.api import keys


def template(name, *requests):
    """Each request is a count, or a count and the number of its mesh constraint."""
    pairs = [request if isinstance(request, tuple) else (request, None) for request in requests]
    devices = {
        "requests": [
            {"name": f"r{index}", "exactly": {"deviceClassName": keys.DRA_DRIVER, "count": count}}
            for index, (count, _) in enumerate(pairs)
        ],
        "constraints": [
            {
                "matchAttribute": keys.MESH_ATTRIBUTE,
                "requests": [f"r{index}" for index, (_, own) in enumerate(pairs) if own == group],
            }
            for group in sorted({group for _, group in pairs} - {None})
        ],
    }
    body = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name}}
    return body | {"spec": {"spec": {"devices": devices}}}


def first_fit(claim_spec, free):
    """`free` has the mesh of each free device, in the slice's order. Returns the devices by request, or None."""
    requests, constraints = claim_spec["devices"]["requests"], claim_spec["devices"].get("constraints", ())

    def complete(chosen):
        tied = ({free[device] for name in each["requests"] for device in chosen.get(name, ())} for each in constraints)
        if any(len(meshes) > 1 for meshes in tied):
            return None
        if len(chosen) == len(requests):
            return chosen
        request, taken = requests[len(chosen)], set(itertools.chain(*chosen.values()))
        options = itertools.combinations([each for each in free if each not in taken], request["exactly"]["count"])
        return next(filter(None, (complete(chosen | {request["name"]: option}) for option in options)), None)

    return complete({})
