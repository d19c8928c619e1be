import dataclasses
import json
import random

import pytest

from a5_operator.diagnosis import scan
from a5_operator.diagnosis.job import judge
from a5_operator.diagnosis.layout import Layout, PodPlace
from a5_operator.diagnosis.verdict import PodLog
from tests.support.logs import (
    acl,
    hccl,
    heartbeat,
    link_error,
    message,
    no_root_info,
    of_rank,
    out_of_memory,
    plog,
    socket_timeout,
    timeout,
    traceback,
    trailer,
    watchdog,
)


def entry(rank):
    level = {"net_layer": 0, "net_instance_id": f"r{rank // 16}", "rank_addr_list": [{"addr": f"df{rank:030x}"}]}
    where = {"server_id": f"n{rank // 2}", "rack_id": rank // 16, "device_id": 4 + rank % 2}
    return {"rank_id": rank, "local_id": rank % 16, "level_list": [level], **where}


TABLE = json.dumps({"rank_list": [entry(rank) for rank in range(32)]}).encode()
LAYOUT = Layout.of(TABLE, [PodPlace(f"p{n}", f"n{n}", 2 * n, (4, 5)) for n in range(16)])


def pod(number, log="", failed=True, ended_at=100, exit="exit code 1"):
    return PodLog(f"p{number}", scan.read(log.encode()), failed, ended_at, exit)


def verdict(*special, rest=None, layout=LAYOUT, **options):
    """Of sixteen pods, which time out unless they are special. Every order must give it."""
    pods = {each.name: each for each in [*(pod(n, rest or timeout()) for n in range(16)), *special]}.values()
    (only,) = {judge(random.Random(seed).sample(list(pods), 16), layout, **options) for seed in range(5)}
    return only


def test_a_link_error_is_placed_at_its_reporter():
    found = verdict(pod(9, link_error("r1/3", "r0/4", clock="10:09:00"), ended_at=200))
    assert (found.code, found.pod, found.node, found.rack, found.npu, found.rank) == ("EI0018", "p9", "n9", 1, 5, 19)
    assert (found.peer.pod, found.peer.npu, found.echoes, found.futile) == ("p2", 4, 15, False)
    assert str(found).startswith("EI0018 (network) at pod p9, node n9, rack 1, NPU 5, rank 19: ")


@pytest.mark.parametrize(
    ("special", "blamed"),
    [
        (pod(7, acl(507054), ended_at=900), True),
        (pod(7, hccl(24), ended_at=900), True),
        (pod(7, acl(507015)), True),
        (pod(7, traceback()), True),
        (pod(7, traceback(), failed=None, ended_at=None, exit=""), True),
        (pod(7, exit="exit code 137, OOMKilled"), True),
        (pod(7, exit="exit code 137", ended_at=50), True),
        (pod(7, exit="exit code 137"), False),
        (pod(7, traceback(), ended_at=130), False),
        (pod(7, traceback("SignalException: Process 1 got signal: 15")), False),
        (pod(7, traceback(), failed=False, ended_at=None), False),
        (pod(7, acl(507018)), False),
    ],
)
@pytest.mark.parametrize("echo", [timeout(), link_error("x/0", "y/0")])
def test_what_beats_echoes(special, blamed, echo):
    assert (verdict(special, rest=echo).pod == "p7") == blamed


def test_a_crash_has_no_class():
    found = verdict(pod(7, traceback()))
    assert (found.code, found.category, found.evidence, found.echoes) == (None, "none", "KeyError: 'labels'", 15)


def test_the_heartbeats_suspect_beats_the_awaited_rank():
    found = verdict(pod(0, timeout(2, heartbeat("r0/1"))), rest=timeout(2, heartbeat("r1/5")))
    assert (found.code, found.pod, found.npu) == ("EI0002", "p10", 5)


def test_waits_are_followed_to_the_rank_that_waits_for_nobody():
    found = verdict(pod(1, timeout(6)), pod(3, timeout(11)), pod(5, failed=False), rest=timeout(2))
    assert (found.pod, found.rank, found.reporter) == ("p5", 11, "p3")


def test_a_cycle_of_waits_blames_nobody():
    found = verdict(pod(1, timeout(0)), rest=timeout(2))
    assert (found.code, found.pod, found.node) == ("EI0002", None, None)
    assert "the cause is not known" in found.advice


def test_timeouts_that_name_no_peer_point_to_the_pod_that_printed_none():
    found = verdict(pod(5, failed=False), rest=watchdog(3))
    assert (found.category, found.pod) == ("transient", None)
    assert found.advice.endswith("printed no timeout: p5.")


WAITS = [
    watchdog(3),
    no_root_info(3),
    message("EE1002", "Stream synchronize timeout."),
    acl(107020),
    "[W1 NPUStream.cpp:1] Warning: NPU warning, error code is 507046[Error]:\n",
    socket_timeout(),
    message("EI0009", "Transport init error. Reason: [Create][DestLink]Create Dest error!"),
]


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(
    "cause", [traceback(), acl(507035), acl(507899), link_error("r0/14", "r0/0"), out_of_memory(7)]
)
def test_a_wait_is_not_blamed_before_another_pods_error(wait, cause):
    assert verdict(pod(7, cause), rest=wait).pod == "p7"


@pytest.mark.parametrize("wait", [watchdog(15), no_root_info(15), of_rank(15, timeout())])
def test_a_crash_is_the_cause_though_the_pods_other_ranks_then_time_out(wait):
    found = verdict(pod(7, of_rank(14, traceback()) + wait))
    assert (found.pod, found.rank, found.category, found.evidence) == ("p7", 14, "none", "[rank14]: KeyError: 'labels'")


@pytest.mark.parametrize(
    "log",
    [
        traceback("ImportError: an optional module") + timeout(),
        of_rank(14, traceback("RuntimeError: sync failed") + timeout()),
        of_rank(14, traceback("RuntimeError: The Inner error is reported as above.")) + of_rank(15, timeout()),
    ],
)
def test_an_exception_that_was_caught_or_that_carries_the_timeout_is_no_earlier_crash(log):
    assert verdict(pod(7, log)).pod is None


@pytest.mark.parametrize(
    ("log", "category"),
    [
        ("", "none"),
        (traceback(), "none"),
        (traceback("RuntimeError: call failed") + "EZ9999: Inner Error!\n" + message("EZ9999", "no kernel"), "unknown"),
        (traceback() + message("EE1001", "rtGetDevMsg failed"), "unknown"),
        (acl(507123), "unknown"),
        (message("EL0777"), "unknown"),
    ],
)
@pytest.mark.parametrize("failed", [True, None])
def test_an_unknown_cause_is_called_that_and_costs_no_retries(log, category, failed):
    found = judge([pod(0, log, failed, exit="exit code 1" if failed else "")], Layout())
    assert (found.category, found.futile) == (category, False)
    assert "cause is not known" in found.advice
    assert ("EZ9999" in log) == found.evidence.endswith("no kernel")


def test_a_bare_user_result_that_follows_another_pods_crash_is_an_echo():
    assert verdict(pod(7, traceback(), ended_at=50), pod(2, hccl(1), ended_at=90)).pod == "p7"


def test_a_lack_of_memory_that_a_pod_survived_is_not_blamed():
    survivor = pod(2, out_of_memory(4) + "step\n" * 3000, failed=False)
    assert verdict(survivor, pod(7, traceback())).pod == "p7"
    assert not verdict(pod(2, out_of_memory(4) + "step\n" * 3000)).futile


def test_the_npu_that_ran_out_of_memory_is_named_by_its_physical_id():
    found = verdict(pod(3, out_of_memory(7, device=1)))
    assert (found.category, found.pod, found.npu, found.futile) == ("user", "p3", 5, True)


def test_a_program_that_numbers_its_own_ranks_is_placed_by_its_devices_alone():
    unordered = dataclasses.replace(LAYOUT, in_order=False)
    assert verdict(rest=timeout(3)).peer.pod == "p1"
    assert verdict(rest=timeout(3), layout=unordered).peer is None
    found = verdict(pod(9, link_error("r1/3", "r0/4")), layout=unordered)
    assert (found.pod, found.npu, found.peer.pod) == ("p9", 5, "p2")


def test_ranks_of_a_smaller_communicator_are_not_the_tables():
    assert verdict(rest=plog("rankSize[4], remoteRank[3]") + timeout(3)).peer is None


def test_logs_name_the_pods_of_a_bare_table():
    pods = [pod(n, trailer(0, 2 * n) + timeout(7 if n != 3 else "unknown")) for n in range(16)]
    found = verdict(*pods, layout=Layout.of(TABLE, ()))
    assert (found.pod, found.node, found.npu) == ("p3", "n3", 5)


def test_an_eid_is_found_in_both_byte_orders():
    eid = bytes.fromhex(f"df{19:030x}")
    assert LAYOUT.by_eid(eid.hex()).rank == LAYOUT.by_eid(eid[::-1].hex()).rank == 19


def test_a_pod_cannot_place_itself_elsewhere():
    assert verdict(pod(2, link_error("r1/3", "r0/0") + trailer(1, 30))).place.rank == 5


@pytest.mark.parametrize(
    ("pod_log", "futile"),
    [
        (pod(1, message("EI0001")), True),
        (pod(1, message("EI0001"), failed=False), False),
        (pod(1, hccl(1)), False),
        (pod(1, message("EI0016", "Value 0a for config addr is invalid")), False),
        (pod(1, message("EI0016", "Value x for config topo_file_path is invalid")), True),
    ],
)
def test_when_a_retry_is_futile(pod_log, futile):
    assert verdict(pod_log).futile == futile


def test_a_generated_table_is_our_fault():
    assert "a5-operator's" in verdict(pod(1, message("EI0014")), generated_table=True).advice
    assert "a5-operator's" not in verdict(pod(1, message("EI0014"))).advice


def test_a_wrong_sum_in_the_preflight_is_placed_and_not_blamed_on_the_jobs_code():
    line = "[ERROR] preflight failed at all-reduce on device 1, rank 11. 3 of 4096 sums are wrong.\n"
    found = verdict(pod(5, line))
    assert (found.pod, found.npu, found.rank, found.evidence) == ("p5", 5, 11, line.strip())
    assert "command never ran" in found.advice


def test_an_error_that_the_pod_outlived_does_not_cost_the_job_its_retries():
    log = f"1970-01-01T00:01:00Z {message('EL0004')}"
    assert [verdict(pod(3, log, ended_at=end)).futile for end in (100, 3000)] == [True, False]
