"""What the design relies on in kubelet and containerd, and the sandbox's stand-in imitates."""

from a5_operator.agent.prepare import store
from a5_operator.api import keys
from a5_operator.fabric import rootinfo
from tests.nodes.lab import reader
from tests.support.lab import UNPLACED

REJECTED = ('"Failed"', "UnexpectedAdmissionError")


async def held_pod(lab, node, *containers):
    """Of a job whose other pod never finds room, so that there is no table."""
    spec = {"nodeSelector": {"kubernetes.io/hostname": node.name}}
    await lab.submit(containers=containers, annotations=UNPLACED, pod_spec=spec)

    async def bound():
        return next((pod for pod in await lab.pods() if pod.node), None)

    return await lab.until(bound, "a pod to be bound")


async def test_only_containers_with_npus_are_held_and_get_mounts(lab):
    pod = await held_pod(lab, lab.sandbox.nodes[0], reader(0, "helper"), reader())
    await lab.until_status(pod.name, "CreateContainerConfigError", "a5-operator holds this container")
    helper = await lab.report(pod.name, "helper")
    assert (helper["modes"], helper["devices"]) == ({}, {})


async def test_a_restarted_kubelet_keeps_only_running_containers_until_the_plugin_is_back(lab):
    node = lab.sandbox.nodes[0]
    await lab.unlabelled("running", node, reader(1))
    await lab.unlabelled("after-init", node, reader(1), initContainers=[reader(1, "first", manner=())])
    for name in ("running", "after-init"):
        await lab.report(name)
    held = await held_pod(lab, node, reader(6))
    await lab.until_status(held.name, "a5-operator holds this container")
    running = await lab.container_id("running")

    async with lab.without_agent(node):
        await lab.unlabelled("late", node, reader(1))
        await lab.until_status("late", *REJECTED)
        await lab.restart_kubelet(node)
        await lab.until_status(held.name, *REJECTED, "DisruptionTarget")
        # A rejected pod is stopped, and takes its phase from the exit code. Ours answers SIGTERM with 0.
        await lab.until_status("after-init", '"Succeeded"')
        await lab.until_described("UnexpectedAdmissionError", "pod", "after-init")
    assert (await lab.status("running"))["phase"] == "Running"
    assert await lab.container_id("running") == running


async def test_the_hold_fails_closed_while_the_agent_is_away(lab):
    await lab.submit(pods=1, pod_spec={"restartPolicy": "OnFailure"})
    ((pod, first),) = await lab.reports(1)
    async with lab.without_agent(lab.node_of(pod)):
        await lab.crash(pod)
        await lab.until_status(pod.name, "CreateContainerConfigError")
    assert (await lab.report(pod.name, restarts=1))["table"] == first["table"]


async def test_before_the_plugin_registers_again_a_container_restarts_unheld_from_the_checkpoint(lab):
    await lab.submit(pods=1, pod_spec={"restartPolicy": "OnFailure"})
    ((pod, first),) = await lab.reports(1)
    node = lab.node_of(pod)
    async with lab.without_agent(node):
        await lab.restart_kubelet(node)
        node.host.host.path(f"/var/lib/a5-operator/{store.relative_path(range(8))}/{store.ROOT_INFO}").unlink()
        await lab.crash(pod)
        second = await lab.report(pod.name, restarts=1)
    assert (second["table"], second["devices"]) == (first["table"], first["devices"])
    assert second["modes"][rootinfo.PATH].startswith("d"), "containerd makes a directory of a missing source"

    # The next hold mends that.
    await lab.crash(pod)
    assert (await lab.report(pod.name, restarts=2))["modes"] == first["modes"]


async def test_list_has_sidecars_and_neither_init_containers_nor_finished_pods(lab):
    node = lab.sandbox.nodes[0]
    early = [reader(1, "first", manner=()), reader(2, "sidecar", restartPolicy="Always")]
    await lab.unlabelled("mixed", node, reader(3), reader(0, "helper"), initContainers=early)
    await lab.unlabelled("done", node, reader(1, manner=()), restartPolicy="Never")
    await lab.report("mixed")
    await lab.until_status("done", "Succeeded")
    assert await node.pod_resources(lab.namespace) == {"mixed": {"sidecar": 2, "train": 3, "helper": 0}}


async def test_only_a_forced_deletion_frees_the_npus_of_a_pod_that_still_runs(lab):
    node = lab.sandbox.nodes[0]
    await lab.unlabelled("old", node, reader(manner=("stay", "stubborn")), terminationGracePeriodSeconds=120)
    old, container = await lab.report("old"), await lab.container_id("old")
    await lab.kubectl("delete", "pod", "old", "--wait=false")
    await lab.unlabelled("early", node, reader())
    await lab.until_status("early", '"Failed"')
    assert (await node.pod_resources(lab.namespace))["old"] == {"train": 8}

    await lab.kubectl("delete", "pod", "old", "--force")
    await lab.unlabelled("new", node, reader())
    assert (await lab.report("new"))["devices"] == old["devices"]
    await node.ctr("tasks", "kill", "--signal=KILL", container)  # This fails unless it still runs.


async def test_an_unlabelled_pods_own_volume_hides_the_plugins_mount(lab):
    """The webhook therefore drops such a mount from a labelled pod."""
    container = reader(1, volumeMounts=[{"name": "own", "mountPath": keys.TABLE_DIRECTORY}])
    await lab.unlabelled("own", lab.sandbox.nodes[0], container, volumes=[{"name": "own", "emptyDir": {}}])
    assert (await lab.report("own"))["write"] == "ok"


async def test_after_a_reboot_a_pod_is_rejected_and_counts_as_disrupted(lab):
    await lab.submit(pods=1, pod_spec={"restartPolicy": "OnFailure"}, backoffLimit=0)
    ((pod, _),) = await lab.reports(1)
    await lab.node_of(pod).reboot()
    await lab.until_status(pod.name, *REJECTED, "DisruptionTarget")
