"""Which certificates the webhook has, and which it serves. Each is its own authority.

A new one is trusted long before it is served, and an old one until it expires. So replicas and API servers need not
change over at one moment.
"""

import datetime
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from a5_operator.errors import UserError

_RENEWED_WITH = 1 / 3
_RETIRED_WITH = 1 / 6
"""Both are the part of a certificate's life that is left."""
_SKEW = datetime.timedelta(hours=1)
_HANDOVER = datetime.timedelta(minutes=10)
"""For this long after a switch from cert-manager, old replicas may still serve its certificate."""
_OWN_NAME = re.compile(r"CN=a5-operator [0-9a-f]+")
_PAIR = re.compile(
    rb"(-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\n)"
    rb"(-----BEGIN PRIVATE KEY-----[^-]+-----END PRIVATE KEY-----\n)"
)
_PEM = serialization.Encoding.PEM


class Pair(NamedTuple):
    certificate: bytes
    key: bytes
    issued: datetime.datetime
    expires: datetime.datetime

    def part_left(self, now: datetime.datetime) -> float:
        return (self.expires - now) / (self.expires - self.issued)


def parse(data: bytes, host: str) -> Iterator[Pair]:
    """Leaves out what is damaged or for another host, so that it is replaced."""
    for certificate, key in _PAIR.findall(data):
        try:
            found = x509.load_pem_x509_certificate(certificate)
            names = found.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            matches = serialization.load_pem_private_key(key, None).public_key() == found.public_key()
        except (ValueError, TypeError, x509.ExtensionNotFound):
            continue
        issued, expires = found.not_valid_before_utc + _SKEW, found.not_valid_after_utc
        if matches and host in names.get_values_for_type(x509.DNSName) and issued < expires:
            yield Pair(certificate, key, issued, expires)


def supplied(chain: bytes, key: bytes, host: str) -> Pair:
    """Parses the tls.crt and tls.key of a Secret that someone else fills. Raises UserError if they cannot serve."""
    if not (chain and key):
        raise UserError("it has no tls.crt or no tls.key")
    try:
        leaf = x509.load_pem_x509_certificates(chain)[0]
        matches = serialization.load_pem_private_key(key, None).public_key() == leaf.public_key()
        names = [each.value for each in leaf.extensions if isinstance(each.value, x509.SubjectAlternativeName)]
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise UserError("its tls.crt and tls.key are not a certificate and an unencrypted key in PEM") from None
    if not matches:
        raise UserError("its tls.key does not belong to its tls.crt")
    valid_for = {name.lower() for each in names for name in each.get_values_for_type(x509.DNSName)}
    if valid_for.isdisjoint({host, f"*.{host.partition('.')[2]}"}):
        raise UserError(f"its certificate is not for {host}")
    return Pair(chain.strip() + b"\n", key, leaf.not_valid_before_utc, leaf.not_valid_after_utc)


def dump(pairs: Sequence[Pair]) -> bytes:
    return b"".join(pair.certificate + pair.key for pair in pairs)


def renewed(pairs: Sequence[Pair], host: str, now: datetime.datetime, life: datetime.timedelta) -> list[Pair]:
    kept = [pair for pair in pairs if pair.expires > now]
    return kept if any(pair.part_left(now) > _RENEWED_WITH for pair in kept) else [*kept, _issue(host, now, life)]


def served(pairs: Sequence[Pair], now: datetime.datetime) -> Pair:
    return next((pair for pair in pairs if pair.part_left(now) > _RETIRED_WITH), pairs[-1])


def bundle(pairs: Sequence[Pair]) -> bytes:
    return b"".join(pair.certificate for pair in pairs)


def carried_over(trusted: bytes, pairs: Sequence[Pair], now: datetime.datetime) -> bytes:
    """Returns the authorities of others in a caBundle, for as long as the keyring is new."""
    if now - min(pair.issued for pair in pairs) > _HANDOVER:
        return b""
    try:
        found = x509.load_pem_x509_certificates(trusted)
    except ValueError:
        return b""
    return b"".join(each.public_bytes(_PEM) for each in found if not _OWN_NAME.fullmatch(each.subject.rfc4514_string()))


def _issue(host: str, now: datetime.datetime, life: datetime.timedelta) -> Pair:
    key, serial, now = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number(), now.replace(microsecond=0)
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"a5-operator {serial:x}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), serial, now - _SKEW, now + life)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Pair(certificate.public_bytes(_PEM), private, now, certificate.not_valid_after_utc)
