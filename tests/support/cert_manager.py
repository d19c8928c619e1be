"""Plays cert-manager's controller and cainjector, as the source of 1.21 has them, for SelfSigned and CA issuers."""

import asyncio
import base64
import contextlib
import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from a5_operator.api import keys
from a5_operator.kube import kinds
from a5_operator.kube.client import Query, ignoring
from a5_operator.kube.kinds import Kind
from a5_operator.sandbox import waiting
from tests.support import examples

CERTIFICATE, ISSUER = Kind("cert-manager.io/v1", "certificates"), Kind("cert-manager.io/v1", "issuers")
CAINJECTOR = "cert-manager-cainjector"
_DEFINITION = Kind("apiextensions.k8s.io/v1", "customresourcedefinitions")
_PEM = serialization.Encoding.PEM


def issue(spec, authority=None, bits=2048):
    """Returns a Secret's entries for a Certificate's spec. `authority` is those of its CA, and None is self-signed."""
    key = signer = rsa.generate_private_key(65537, bits)
    subject = issuer = x509.Name.from_rfc4514_string(f"CN={spec['commonName']}" if "commonName" in spec else "")
    if authority:
        signer = serialization.load_pem_private_key(authority["tls.key"], None)
        issuer = x509.load_pem_x509_certificate(authority["tls.crt"]).subject
    now = datetime.datetime.now(datetime.UTC)
    end = now + datetime.timedelta(hours=int(spec["duration"].partition("h")[0]))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), now, end)
    builder = builder.add_extension(x509.BasicConstraints(spec.get("isCA", False), None), critical=True)
    if "dnsNames" in spec:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, spec["dnsNames"])), critical=True)
    certificate = builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)
    private = key.private_bytes(_PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    return {"tls.crt": certificate, "tls.key": private, "ca.crt": authority["tls.crt"] if authority else certificate}


@contextlib.asynccontextmanager
async def running(client):
    for kind, name in ((CERTIFICATE, "Certificate"), (ISSUER, "Issuer")):
        await client.create(_DEFINITION, examples.definition({"apiVersion": kind.api_version, "kind": name}))

    async def served():
        with ignoring(404):
            return len((await client.request("GET", ISSUER.group_path))["resources"]) == 4  # Each has a status.

    async def reconcile():
        while True:
            for certificate in await client.items(Query(CERTIFICATE)):
                await _ensure_secret(client, certificate)
            for kind in (kinds.MUTATING_WEBHOOKS, kinds.VALIDATING_WEBHOOKS):
                await _inject(client, kind)
            await asyncio.sleep(0.2)

    await waiting.until(served, "cert-manager's CRDs")
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(reconcile())
        yield
        task.cancel()


async def _entries(client, name, namespace):
    secret = await client.get(kinds.SECRET, name, namespace)
    return secret and {entry: base64.b64decode(value) for entry, value in secret["data"].items()}


async def _ensure_secret(client, certificate):
    spec, name, namespace = certificate["spec"], certificate["metadata"]["name"], certificate["metadata"]["namespace"]
    issuer = await client.get(ISSUER, spec["issuerRef"]["name"], namespace)
    if not issuer or await _entries(client, spec["secretName"], namespace):
        return
    authority = None
    if (ca := issuer["spec"].get("ca")) and not (authority := await _entries(client, ca["secretName"], namespace)):
        return
    entries = issue(spec, authority)
    issued = x509.load_pem_x509_certificate(entries["tls.crt"])
    dates = {"notBefore": issued.not_valid_before_utc, "notAfter": issued.not_valid_after_utc}
    status = {field: f"{date:%FT%TZ}" for field, date in dates.items()}
    await client.patch(CERTIFICATE.path(namespace, name, "status"), {"status": status})
    data = {entry: base64.b64encode(value).decode() for entry, value in entries.items()}
    metadata = {"name": spec["secretName"], "namespace": namespace}
    await client.create(kinds.SECRET, {"metadata": metadata, "type": "kubernetes.io/tls", "data": data})


async def _inject(client, kind):
    """Adds the CA to what each webhook trusts already, by a forced server-side apply."""
    stored = await client.get(kind, keys.WEBHOOK)
    if not (source := stored["metadata"].get("annotations", {}).get(keys.INJECT_CA_FROM)):
        return
    namespace, name = source.split("/")
    certificate = await client.get(CERTIFICATE, name, namespace)
    if not (entries := certificate and await _entries(client, certificate["spec"]["secretName"], namespace)):
        return
    bundles = {hook["name"]: base64.b64decode(hook["clientConfig"].get("caBundle", "")) for hook in stored["webhooks"]}
    if all(entries["ca.crt"] in bundle for bundle in bundles.values()):
        return
    hooks = [
        {"name": hook, "clientConfig": {"caBundle": base64.b64encode(bundle + entries["ca.crt"]).decode()}}
        for hook, bundle in bundles.items()
    ]
    body = {"apiVersion": stored["apiVersion"], "kind": stored["kind"], "metadata": {"name": keys.WEBHOOK}}
    options = {"fieldManager": CAINJECTOR, "force": "true"}
    path = kind.path(name=keys.WEBHOOK)
    await client.request("PATCH", path, body | {"webhooks": hooks}, options, "application/apply-patch+yaml")
