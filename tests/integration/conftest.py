import pytest

from tests.support.fake_host import FakeHost


@pytest.fixture
def node(tmp_path, monkeypatch):
    """An empty host."""
    fake = FakeHost(tmp_path / "host")
    monkeypatch.setenv("DCMI_STAND_IN", str(fake.description))
    return fake
