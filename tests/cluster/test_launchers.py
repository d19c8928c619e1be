"""Launchers and sidecars, through the chart's webhooks and the real Job controller."""

import json

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from a5_operator.kube import kinds
from tests.support import examples, manifests
from tests.support.side_by_side import side_by_side

# Pod rank 0 listens on the address that it is given, as msrun's scheduler does.
MEET = """\
import os, socket, time
if os.environ["A5_ATTEMPT"] == "0":
    raise SystemExit(1)
assert "rank_list" in open(os.environ["A5_RANK_TABLE_FILE"]).read() and "RANK_TABLE_FILE" not in os.environ
address = os.environ["PET_MASTER_ADDR"], 8118
if os.environ["A5_POD_RANK"] == "0":
    socket.create_server(address).accept()[0].sendall(b"hello")
else:
    while not socket.create_connection(address).recv(9):
        time.sleep(0.1)
"""
ENV = ["python", "-S", "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


@side_by_side
async def test_pods_meet_on_a_declared_port_after_a_restart_in_place_and_their_sidecars_know_where(lab):
    await lab.nodes(Product.POD_950, 2)
    ports = [{"containerPort": 8118}, {"containerPort": 8118, "protocol": "UDP"}]
    main = manifests.container(command=["python", "-S", "-c", MEET], ports=ports)
    containers = [main, manifests.container(0, "side", ENV)]
    settings = {keys.VARIABLES: "true", keys.RANK_TABLE: "file", keys.RESTART: "in-place"}
    await lab.submit(containers=containers, annotations=settings, backoffLimit=0)
    await lab.table(reason="Finished", words="has succeeded")
    for rank, pod in enumerate(await lab.pods()):
        env = json.loads(await lab.kubectl("logs", pod.name, "-c", "side"))
        assert (env["A5_FIRST_RANK"], env["PET_NPROC_PER_NODE"]) == (str(8 * rank), "8")
        assert (env["A5_LEADER_ADDR"] == pod.leader_address) == (rank > 0)


@side_by_side
async def test_an_mpi_launcher_has_no_pod_until_its_workers_run_and_then_has_their_variables(lab):
    created = await lab.apply(examples.load("mpijob"))
    launcher, *workers = examples.mpi_children(created)
    launcher["spec"]["template"]["metadata"]["annotations"] = {keys.VARIABLES: "true"}
    launcher["spec"]["template"]["spec"] |= {"containers": [manifests.container(0, command=ENV)]}
    # No worker exists yet, so only the webhook can have done this.
    assert (await lab.client.create(kinds.JOB, launcher))["spec"]["parallelism"] == 0
    path = kinds.JOB.path(lab.namespace, "train-launcher")
    await lab.client.patch(path, {"spec": {"suspend": True, "parallelism": 1}})
    assert (await lab.client.patch(path, {"spec": {"suspend": False}}))["spec"]["parallelism"] == 0

    for worker in workers:
        await lab.apply(worker)
    await lab.table("train.mpijob", "WaitingForCapacity")
    assert await lab.pods("train-launcher") == []
    await lab.nodes(Product.POD_950, 2)
    ((_, env),) = await lab.reports(1, "train-launcher")
    (address,) = {pod.leader_address for pod in await lab.pods(None)}
    names = ("A5_RANK_COUNT", "PET_NNODES", "PET_NPROC_PER_NODE", "PET_MASTER_ADDR", "PET_MASTER_PORT")
    assert [env[name] for name in names] == ["16", "2", "8", address, "29500"]
