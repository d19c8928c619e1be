import pytest

from tests.support import cli
from tests.support.fake_host import FakeHost


@pytest.fixture(scope="package")
async def forked_a5ctl():
    """Saves each `a5ctl` command its imports, which take longer than most commands do."""
    async with cli.forking():
        yield


@pytest.fixture
def node(tmp_path, monkeypatch):
    """An empty host."""
    fake = FakeHost(tmp_path / "host")
    monkeypatch.setenv("DCMI_STAND_IN", str(fake.description))
    return fake
