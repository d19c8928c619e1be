"""The simulated kubelets' client. Like a real kubelet, they outlast a restart of the API server."""

import asyncio
from typing import Any

from a5_operator.api.meta import Json
from a5_operator.kube.client import ApiError, Client

_RETRY_SECONDS = 0.3
_AWAY = (0, 429, 500, 503, 504)


class PatientClient(Client):
    async def request(self, *arguments: Any, **options: Any) -> Json:
        while True:
            try:
                return await super().request(*arguments, **options)
            except ApiError as error:
                if error.status not in _AWAY:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
