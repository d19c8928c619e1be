"""Keeps the webhook's certificate current: the operator's own, or one that cert-manager issues.

Every replica does this, since each serves the webhook with or without a leader. Writes are conditional, so they agree.
"""

import abc
import asyncio
import base64
import datetime
import logging
import ssl
from pathlib import Path

from a5_operator.api import keys
from a5_operator.api.meta import Json
from a5_operator.controller.webhook import keyring
from a5_operator.controller.webhook.keyring import Pair
from a5_operator.errors import UserError
from a5_operator.kube import informer, kinds
from a5_operator.kube.client import ApiError, Client, named
from a5_operator.kube.informer import Informer, Key
from a5_operator.kube.notifier import Notifier

_ENTRY = "keyring.pem"
_CAINJECTOR = "cert-manager-cainjector"
_CHECKS_IN_A_LIFE = 24
_MAX_PAUSE_SECONDS = 30
_log = logging.getLogger(__name__)


class CertSource(abc.ABC):
    """Follows one Secret, and loads its certificate into the TLS context of the running server."""

    def __init__(self, client: Client, secret: Key, directory: Path) -> None:
        self.ready = asyncio.Event()
        self.serving: Pair | None = None
        self.file = directory / "tls.pem"
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._client = client
        self._key = secret
        self._host = f"{keys.OPERATOR}.{secret.namespace}.svc"
        self._changed = Notifier()
        self._secret = Informer(named(kinds.SECRET, secret.name, secret.namespace), informer.raw, self._changed.notify)

    @abc.abstractmethod
    async def run(self) -> None: ...

    def _serve(self, pair: Pair) -> None:
        if pair == self.serving:
            return
        candidate = self.file.with_suffix(".new")
        candidate.touch(mode=0o600)
        candidate.write_bytes(keyring.dump([pair]))
        try:
            # A load that fails halfway would spoil the context that is in use.
            ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(candidate)
        except ssl.SSLError as error:
            raise UserError(f"OpenSSL refuses its certificate or key ({error.reason})") from None
        self.context.load_cert_chain(candidate.replace(self.file))
        self.serving = pair
        self.ready.set()
        _log.info("Serving a certificate that is valid until %s.", pair.expires.isoformat())


class CertWatcher(CertSource):
    """Serves what cert-manager puts into the Secret, and writes nothing. While that is unusable, the last one stays."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._secret.run(self._client))
            await self._secret.has_synced.wait()
            async for _ in self._changed.changes():
                try:
                    self._step()
                except UserError as error:
                    see = f"kubectl -n {self._key.namespace} describe certificate {keys.WEBHOOK}"
                    _log.warning("The webhook cannot use Secret %s: %s. See `%s`.", self._key.name, error, see)

    def _step(self) -> None:
        if (secret := self._secret.get(self._key)) is None:
            raise UserError("it does not exist")
        self._serve(keyring.supplied(_entry(secret, "tls.crt"), _entry(secret, "tls.key"), self._host))


class CertRotator(CertSource):
    """Issues the certificates itself, and keeps them in their Secret and in the webhook configurations."""

    def __init__(self, client: Client, namespace: str, directory: Path, life: datetime.timedelta) -> None:
        super().__init__(client, Key(namespace, keys.WEBHOOK), directory)
        self._check_seconds = min(life.total_seconds() / _CHECKS_IN_A_LIFE, _MAX_PAUSE_SECONDS)
        self._life = life
        self._pairs: list[Pair] = []
        self._configurations = [
            Informer(named(kind, keys.WEBHOOK), _with_managed_fields, self._changed.notify)
            for kind in (kinds.MUTATING_WEBHOOKS, kinds.VALIDATING_WEBHOOKS)
        ]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for followed in (self._secret, *self._configurations):
                tasks.create_task(followed.run(self._client))
                await followed.has_synced.wait()
            async for _ in self._changed.changes(self._check_seconds):
                try:
                    await self._step(datetime.datetime.now(datetime.UTC))
                except UserError as error:
                    # After a conflict the watch brings the other replica's write.
                    if not (isinstance(error, ApiError) and error.status == 409):
                        _log.warning("The webhook's certificate: %s", error)

    async def _step(self, now: datetime.datetime) -> None:
        pairs = self._pairs = await self._renew(now)
        self._serve(keyring.served(pairs, now))
        for configurations in self._configurations:
            for stored in list(configurations.values()):
                if keys.INJECT_CA_FROM in stored["metadata"].get("annotations", {}):
                    _log.debug("The caBundle is left to cert-manager while %s is set.", keys.INJECT_CA_FROM)
                elif (trusting := _trusting(stored, pairs, now)) != stored:
                    configurations.put(await self._client.update(configurations.query.kind, trusting))

    async def _renew(self, now: datetime.datetime) -> list[Pair]:
        if (secret := self._secret.get(self._key)) is None:
            message = f"Secret {keys.WEBHOOK} is gone. `helm upgrade` or `kubectl apply` makes it again"
            if not self._pairs:
                raise UserError(message)
            _log.warning("%s, and until then no certificate is renewed.", message)
            return self._pairs
        stored = _entry(secret, _ENTRY)
        pairs = keyring.renewed(list(keyring.parse(stored, self._host)), self._host, now, self._life)
        if (data := keyring.dump(pairs)) != stored:
            changed = secret | {"data": {_ENTRY: base64.b64encode(data).decode()}}
            self._secret.put(await self._client.update(kinds.SECRET, changed))
        return pairs


def _entry(secret: Json, name: str) -> bytes:
    return base64.b64decode((secret.get("data") or {}).get(name) or "")


def _with_managed_fields(body: Json) -> Json:
    return body


def _trusting(configuration: Json, pairs: list[Pair], now: datetime.datetime) -> Json:
    def trusting(client_config: Json) -> Json:
        others = keyring.carried_over(base64.b64decode(client_config.get("caBundle", "")), pairs, now)
        return client_config | {"caBundle": base64.b64encode(keyring.bundle(pairs) + others).decode()}

    hooks = [hook | {"clientConfig": trusting(hook["clientConfig"])} for hook in configuration["webhooks"]]
    metadata = dict(configuration["metadata"])
    # For as long as the cainjector is a manager of a webhook, a rollback to a release without that webhook fails.
    if others := [entry for entry in metadata.get("managedFields", ()) if entry.get("manager") != _CAINJECTOR]:
        metadata["managedFields"] = others
    return configuration | {"metadata": metadata, "webhooks": hooks}
