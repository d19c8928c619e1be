"""What the operator serves when cert-manager's Secret goes wrong."""

import asyncio
import base64
import contextlib
import ssl

import pytest

from a5_operator.controller.webhook.certificates import CertWatcher
from a5_operator.kube.informer import Key
from a5_operator.sandbox import waiting
from tests.support import cert_manager

HOST = "a5-operator.ns.svc"
SPEC = {"commonName": "webhook", "dnsNames": [HOST], "duration": "1h"}
FIRST, SECOND = cert_manager.issue(SPEC), cert_manager.issue(SPEC)


class OneSecret:
    """An API server on which the Secret does not exist at first."""

    def __init__(self):
        self._events, self._version = asyncio.Queue(), 1

    def send(self, entries, event="MODIFIED"):
        self._version += 1
        metadata = {"namespace": "ns", "name": "tls", "resourceVersion": str(self._version)}
        data = {name: base64.b64encode(value).decode() for name, value in entries.items()}
        self._events.put_nowait({"type": event, "object": {"metadata": metadata, "data": data}})

    async def pages(self, _query):
        yield {"metadata": {"resourceVersion": "1"}, "items": []}

    async def watch(self, _query, _version):
        while True:
            yield await self._events.get()


def presented(context):
    """The certificate that a new connection gets."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    client, server = trusting.wrap_bio(down, up), context.wrap_bio(up, down, server_side=True)
    for side in (client, server, client):
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return ssl.DER_cert_to_PEM_cert(client.getpeercert(binary_form=True)).encode()


@pytest.mark.parametrize(
    ("entries", "event", "words"),
    [
        (FIRST, "DELETED", "it does not exist"),
        ({"tls.key": FIRST["tls.key"]}, "MODIFIED", "no tls.crt"),
        (FIRST | {"tls.crt": b"junk"}, "MODIFIED", "not a certificate"),
        (FIRST | {"tls.crt": SECOND["tls.crt"]}, "MODIFIED", "does not belong"),
        (cert_manager.issue(SPEC | {"dnsNames": ["other"]}), "MODIFIED", f"not for {HOST}"),
        (cert_manager.issue(SPEC, bits=1024), "MODIFIED", "OpenSSL refuses"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_last_good_certificate_is_served_until_the_next(tmp_path, caplog, entries, event, words):
    async def until(fact):
        async def probe():
            return fact()

        await waiting.until(probe, "the watcher")

    api = OneSecret()
    watcher = CertWatcher(api, Key("ns", "tls"), tmp_path)
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(watcher.run())
        await until(lambda: "describe certificate" in caplog.text)
        assert not watcher.ready.is_set()
        api.send(FIRST, "ADDED")
        await watcher.ready.wait()
        caplog.clear()
        api.send(entries, event)
        await until(lambda: words in caplog.text)
        assert presented(watcher.context) == FIRST["tls.crt"]
        api.send(SECOND | {"tls.crt": SECOND["tls.crt"].replace(b"\n", b"\r\n").strip()})
        await until(lambda: presented(watcher.context) == SECOND["tls.crt"])
        task.cancel()
