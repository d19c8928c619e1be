import pytest

from a5_operator.sandbox import cluster
from tests.support import lab as labs


@pytest.fixture(scope="package")
async def sandbox():
    async with cluster.start(print, labs.VALUES) as started:
        yield started
