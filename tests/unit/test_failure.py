import pytest

from a5_operator.workloads import failure

ENDED = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": "1970-01-01T00:01:40Z"}}


@pytest.mark.parametrize(
    ("fields", "restarted"),
    [
        ({"state": ENDED, "restartCount": 0}, False),
        ({"state": {"waiting": {}}, "lastState": ENDED, "restartCount": 0}, True),
        ({"state": {"running": {}}, "lastState": ENDED, "restartCount": 1}, True),
    ],
)
def test_one_failure_is_one_attempt_whenever_we_look(fields, restarted):
    status = {"phase": "Running", "containerStatuses": [{"name": "train", **fields}]}
    assert failure.latest(status, "train") == ("train", 0, restarted, 100, "exit code 137, OOMKilled")
    assert failure.latest(status, "another") is None
