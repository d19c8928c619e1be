"""Events, so that `kubectl describe` on a workload tells what its table is waiting for."""

import logging

from a5_operator.api.meta import Json
from a5_operator.kube import kinds
from a5_operator.kube.client import ApiError, Client, now

_log = logging.getLogger(__name__)
_MAX_MESSAGE = 1024


async def record(
    client: Client, about: Json, reason: str, message: str, warning: bool, source: str = "a5-operator"
) -> None:
    """An Event is a courtesy: a failure to write it is logged, and holds nothing up."""
    identity = {key: about["metadata"][key] for key in ("namespace", "name", "uid")}
    event = {
        "metadata": {"namespace": identity["namespace"], "generateName": f"{identity['name']}-"},
        "involvedObject": {"apiVersion": about["apiVersion"], "kind": about["kind"], **identity},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:_MAX_MESSAGE],
        "source": {"component": source},
        "firstTimestamp": now(),
        "lastTimestamp": now(),
        "count": 1,
    }
    try:
        await client.create(kinds.EVENT, event)
    except ApiError as error:
        _log.warning("Could not record an Event: %s", error)
