import gc
import os

import hypothesis
import pytest

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

gc.set_threshold(50_000, 10, 100)  # As the operator's process does.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Modules and collected tests are never freed, so the garbage collector need never scan them.


@pytest.fixture
async def lab(sandbox):
    """Each package that needs one has a sandbox of its own."""
    from tests.support import lab as labs

    async with labs.Lab(sandbox) as opened:
        yield opened
        labs.check_logs(sandbox)
