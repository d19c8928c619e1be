import datetime
import ssl

from a5_operator.controller.webhook import keyring
from tests.support import cert_manager

HOST, LIFE = "a5-operator.ns.svc", datetime.timedelta(days=360)
START = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)


def day(number):
    return START + datetime.timedelta(days=number)


def test_whatever_is_served_has_long_been_trusted_and_stays_so():
    pairs, trusted, serving = [], {}, {}
    for number in range(0, 1200, 5):
        stored = list(keyring.parse(keyring.dump(pairs), HOST))
        assert stored == pairs
        pairs = keyring.renewed(stored, HOST, day(number), LIFE)
        trusted[number], serving[number] = keyring.bundle(pairs), keyring.served(pairs, day(number))
        assert len(pairs) <= 2
    assert len(set(serving.values())) == 5
    for number in range(50, 1150, 5):
        assert all(serving[number].certificate in trusted[number + offset] for offset in (-50, 0, 50))


def test_after_a_long_outage_a_new_one_is_served_at_once():
    (new,) = keyring.renewed(keyring.renewed([], HOST, START, LIFE), HOST, day(400), LIFE)
    assert keyring.served([new], day(400)).expires == day(760)


def test_what_is_damaged_or_for_another_host_is_left_out(tmp_path):
    (one,), (two,) = (keyring.renewed([], HOST, START, LIFE) for _ in range(2))
    for data in (b"junk", one.certificate, one.certificate + two.key, keyring.dump([one]).replace(b"MII", b"AII")):
        assert list(keyring.parse(data + keyring.dump([two]), HOST)) == [two]
    assert list(keyring.parse(keyring.dump([one]), "a5-operator.other.svc")) == []
    (tmp_path / "tls.pem").write_bytes(keyring.dump([one]))
    ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(tmp_path / "tls.pem")


def test_cert_managers_ca_stays_trusted_only_while_the_keyring_is_new():
    theirs = cert_manager.issue({"commonName": "a5-operator-ca", "duration": "1h"})["ca.crt"]
    lost, new = (keyring.renewed([], HOST, START, LIFE) for _ in range(2))
    trusted = keyring.bundle(lost) + theirs + keyring.bundle(new)
    assert keyring.carried_over(trusted, new, START + datetime.timedelta(minutes=9)) == theirs
    assert keyring.carried_over(trusted, new, START + datetime.timedelta(minutes=11)) == b""
    assert keyring.carried_over(b"junk", new, START) == b""
