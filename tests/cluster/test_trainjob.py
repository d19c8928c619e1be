"""A TrainJob under its real CRDs. The test makes the JobSet and the Job, as Trainer and JobSet were seen to."""

import json

from a5_operator.api import keys
from a5_operator.fabric.products import Product
from tests.support import examples, trainjobs
from tests.support.side_by_side import side_by_side


@side_by_side
async def test_a_train_job_has_its_settings_a_process_for_each_npu_and_its_events(lab):
    await lab.nodes(Product.POD_950, 2)
    stored = await lab.apply(trainjobs.train_job({keys.HCCL_LOGS: "true"}))
    for job in examples.job_set_jobs(await lab.apply(trainjobs.job_set(stored))):
        await lab.apply(job)
    seen = [report["env"] for _, report in await lab.reports(2, None)]
    assert [(env["PET_NODE_RANK"], env[trainjobs.COUNT], env["ASCEND_LOG_PRINT_TO_STDOUT"]) for env in seen] == [
        ("0", "8", "1"),
        ("1", "8", "1"),
    ]
    await lab.until_described("Generation 1: 16 ranks on 2 nodes", "trainjob", "train")
    assert json.loads((await lab.a5ctl("ranktable", "get", "trainjob/train")).stdout)["rank_count"] == 16
    picture = json.loads((await lab.a5ctl("topology", "--job", "trainjob/train", "-o", "json")).stdout)
    assert len(picture["jobs"]) == 1
