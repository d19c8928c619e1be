import logging
import random

import pytest

from tests.controller.harness import clock
from tests.controller.harness.cluster import Cluster


@pytest.fixture
def loop(caplog):
    """A virtual clock. An exception that is logged while it runs fails the test."""
    caplog.set_level(logging.INFO)
    state = random.getstate()
    random.seed(0)  # Backoff has jitter.
    with clock.virtual_loop() as virtual:
        yield virtual
    random.setstate(state)
    records = [*caplog.get_records("setup"), *caplog.get_records("call"), *caplog.records]
    errors = [caplog.handler.format(record) for record in records if record.exc_info or "Traceback" in record.message]
    if errors:
        pytest.fail("\n".join(errors[:3]), pytrace=False)


@pytest.fixture
def cluster(loop):
    """A cluster without nodes, whose operator leads."""
    made = Cluster(loop)
    made.start_operator()
    return made
