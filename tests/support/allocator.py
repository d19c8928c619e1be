"""kube-scheduler's allocator for claims, by brute force. It shares no code with the planner's prediction."""

import itertools

from tests.support import claim_templates


def template(name, *requests):
    """Each request is a count, or a count and the number of its mesh constraint."""
    pairs = [request if isinstance(request, tuple) else (request, None) for request in requests]
    named = {f"r{index}": pair for index, pair in enumerate(pairs)}
    constraints = [
        claim_templates.in_one_mesh(*(key for key, (_, own) in named.items() if own == group))
        for group in sorted({group for _, group in pairs} - {None})
    ]
    asked = (claim_templates.request(count, key) for key, (count, _) in named.items())
    return claim_templates.template(*asked, name=name, constraints=constraints)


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
