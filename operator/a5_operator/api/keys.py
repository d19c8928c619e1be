"""The names that users type and read."""

import re
from collections.abc import Mapping

from a5_operator.errors import UserError, quoted

GROUP = "a5-operator.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
RESOURCE = "huawei.com/npu"
SHARED_RESOURCE = f"{RESOURCE}.shared"
DRA_DRIVER = "npu.huawei.com"
"""MindCluster's name for the DRA driver. The DeviceClass has it too."""

# On a workload or its pod template.
MANAGED = f"{GROUP}/managed"
MANAGED_SELECTOR = f"{MANAGED}=true"
SCALE_OUT = f"{GROUP}/scale-out"
PLACEMENT = f"{GROUP}/placement"
SUPER_POD_BLOCK = f"{GROUP}/super-pod-block"
RACK_BLOCK = f"{GROUP}/rack-block"
RANK_TABLE = f"{GROUP}/rank-table"
PREFLIGHT = f"{GROUP}/preflight"
HCCL_LOGS = f"{GROUP}/hccl-logs"
REPAIR = f"{GROUP}/repair"
RETRY_USER_ERRORS = f"{GROUP}/retry-user-errors"
RESTART = f"{GROUP}/restart"
MAX_RESTARTS = f"{GROUP}/max-restarts"
HANG_TIMEOUT = f"{GROUP}/hang-timeout"
CHECKPOINT_SIGNAL = f"{GROUP}/checkpoint-signal"
CHECKPOINT_TIMEOUT = f"{GROUP}/checkpoint-timeout"
PODS = f"{GROUP}/pods"
POD_GROUP = f"{GROUP}/group"
INDEX = f"{GROUP}/index"
SERVICE = f"{GROUP}/service"
RAY_GANG = f"{GROUP}/ray-gang"
VARIABLES = f"{GROUP}/variables"
MINDCLUSTER_SERVICE = "inferserviceid"
MINDCLUSTER_OPT_IN = "ring-controller.atlas"
MINDCLUSTER_REPAIR = "fault-scheduling"
MINDCLUSTER_POD_REPAIR = "pod-rescheduling"
MINDCLUSTER_RETRIES = "fault-retry-times"
MINDCLUSTER_GANG = "deploy-name"
MINDCLUSTER_SCALE_OUT = "scaleout-type"
MINDCLUSTER_AFFINITY = "super-pod-affinity"
MINDCLUSTER_SUPER_POD_BLOCK = "sp-block"
MINDCLUSTER_RACK_BLOCK = "ra-block"
MINDCLUSTER_MEMORY_DOMAIN = "huawei.com/schedule_ubmemory"
FOR_USERS = frozenset(
    key for key in list(globals().values()) if str(key).startswith(f"{GROUP}/") and key != API_VERSION
) - {MANAGED_SELECTOR}
"""Our keys above this line. A warning about a misspelt key offers the nearest of them."""

# On a pod, from the webhook and the operator.
GATE = f"{GROUP}/gang"
TABLE = f"{GROUP}/table"
"""The value is empty for a job that has asked for no table."""
TABLE_UID = f"{GROUP}/table-uid"
POD_RANK = f"{GROUP}/pod-rank"
FIRST_RANK = f"{GROUP}/first-rank"
RANK_COUNT = f"{GROUP}/rank-count"
POD_COUNT = f"{GROUP}/pod-count"
LEADER_ADDRESS = f"{GROUP}/leader-address"
LEADER_PORT = f"{GROUP}/leader-port"
LEADER_NPUS = f"{GROUP}/leader-npus"
"""These two are only on pods without NPUs that have asked for the gang's variables."""
NO_SERVICE_ADDRESS = "127.0.0.1"
"""The value of LEADER_ADDRESS in a job that needs no Service."""
LEADER = f"{GROUP}/leader"
"""A label of pod rank 0. Its value is the pod's own UID, so that a Service never reaches an earlier leader."""
MINDCLUSTER_POD_RANK = "hccl/rankIndex"
MADE_BY = f"{GROUP}/made-by"
"""The kind and name of the pod's controller when the pod was created. It is empty if there was none."""
RAY_MEMBER = f"{GROUP}/ray-member"
"""Whether a Ray pod is in its replica's gang or its cluster's, and how many hosts its replica has."""
IN_POD_GROUP = f"{GROUP}/in-pod-group"
"""A label of a pod without NPUs that names a Volcano PodGroup."""
CLAIM = f"{GROUP}/claim"
"""The ResourceClaimTemplate that has the pod's NPUs, and what that asked for when the pod was created."""
PLACED_BY = f"{GROUP}/placed-by"
PINNED_TO = f"{GROUP}/pinned-to"
PINNED_AT = f"{GROUP}/pinned-at"
RESTARTING = f"{GROUP}/restarting"
"""The operator is about to delete the pod. The value has the pod's UID, so that a copy of the pod is not affected."""

# On an AscendJob, and on its pods.
RETRIES = f"{GROUP}/retries"
JOB_SHAPE = f"{GROUP}/job-shape"

# On the Job of an MPIJob's launcher.
STOPPED = f"{GROUP}/stopped"

# On a Job, ReplicaSet or StatefulSet.
TABLE_READY = f"{GROUP}/table-ready"
"""On a pod whose table came late. The change makes kubelet prepare the pod's claim again at once."""
QUOTA_TURN = f"{GROUP}/quota-turn"
"""When its controller was last woken to make pods that had been refused, for a quota or a missing template."""

# A label of the Jobs and pods of `a5ctl validate`, and a taint of the nodes that it has reserved.
VALIDATION = f"{GROUP}/validation"

# On a RankTable.
EPOCH = f"{GROUP}/epoch"

# On a RankTableChunk, which also has TABLE_UID.
TABLE_DIGEST = f"{GROUP}/table-digest"
PING = f"{GROUP}/ping"

# The chart's objects.
OPERATOR = "a5-operator"
WEBHOOK = "a5-operator-webhook"
INJECT_CA_FROM = "cert-manager.io/inject-ca-from"
"""On a webhook configuration whose caBundle cert-manager writes."""
ELECTS = f"{GROUP}/elects"
"""A label of the operator's pods."""
CONFIG_CHECKSUM = f"{GROUP}/config-checksum"
"""This annotation of the agents' pod template restarts them when their settings change."""

# An agent's Lease.
AGENT_LEASE_PREFIX = "a5-agent-"
"""The node's name follows. Without a prefix, a node could have the name of another Lease in the namespace."""
HEARTBEAT = f"{GROUP}/heartbeat"

# On MindCluster's ConfigMap, which also has TABLE.
NOTE = f"{GROUP}/note"

# On a node. Most are MindCluster's, so that existing selectors keep working.
PRODUCT = "accelerator-type"
ACCELERATOR = "accelerator"
CHIP_NAME = "node.kubernetes.io/npu.chip.name"
HOST_ARCH = "host-arch"
SERVER_TYPE = "servertype"
CHIP_MEMORY = "mind-cluster/npu-chip-memory"
DRIVER_VERSION = "huawei.com/driver.version"
SUPER_POD_LABEL = "huawei.com/topotree.superpodid"
SERVER_LABEL = "huawei.com/topotree.serverid"
RACK_LABEL = "huawei.com/topotree.rackid"
SUPER_POD_ID = "superPodID"
SERVER_INDEX = "serverIndex"
RACK_ID = "rackID"
SOC = f"{GROUP}/soc"
ARCHITECTURE = f"{GROUP}/npu-arch"
AI_CORES = f"{GROUP}/ai-cores"
MEMORY_GIB = f"{GROUP}/npu-memory-gib"
UNIFIED_BUFFER_KIB = f"{GROUP}/unified-buffer-kib"
PAUSED = f"{GROUP}/paused"
INTERFACE = f"{GROUP}/interface"
MESH_ATTRIBUTE = f"{GROUP}/mesh"
"""An attribute of a device in the node's ResourceSlice: the lowest physical id in its mesh."""
LOCAL_ID_ATTRIBUTE = f"{GROUP}/localId"
PRODUCT_ATTRIBUTE = f"{GROUP}/product"
CHIP_ATTRIBUTE = f"{GROUP}/chip"
SUPER_POD_ATTRIBUTE = f"{GROUP}/superPod"
RACK_ATTRIBUTE = f"{GROUP}/rack"
CDI_KIND = f"{GROUP}/npu"
SHARED_NPUS = f"{GROUP}/shared-npus"
"""An annotation or a label that names the NPUs to share, such as `0-3` or `all`."""
DERIVED_PRODUCT = f"{GROUP}/derived-product"
STACK = f"{GROUP}/stack"
STACK_POSITION = f"{GROUP}/stack-position"
SIMULATED_INDEX = f"{GROUP}/simulated-index"

# In a container.
TABLE_DIRECTORY = "/user/serverid/devindex/config"
TABLE_FILE_NAME = "hccl.json"
VERSION_FILE_NAME = "version"
TABLE_PATH = f"{TABLE_DIRECTORY}/{TABLE_FILE_NAME}"
PREFLIGHT_PATH = "/usr/local/bin/a5-preflight"
SUPERVISOR_PATH = "/usr/local/bin/a5-run"
SOCKET_VARIABLE = "A5_AGENT_SOCKET"
SOCKET_PATH = f"{TABLE_DIRECTORY}/agent.sock"
TABLE_VARIABLE = "RANK_TABLE_FILE"
TABLE_PATH_VARIABLE = "A5_RANK_TABLE_FILE"
MEMORY_VARIABLE = "A5_NPU_MEMORY_MIB"
VISIBLE_DEVICES = "ASCEND_VISIBLE_DEVICES"

_NO_PLACE = 2**32 - 2


def place_number(annotations: Mapping[str, str], key: str) -> int | None:
    """Parses a super pod, rack or server number. MindCluster writes -1 or -2 if there is none."""
    text = annotations.get(key, "").strip() or "-1"
    if not re.fullmatch("-?[0-9]{1,10}", text):
        raise UserError(f"annotation {key} must be a whole number, found {quoted(text)}")
    return int(text) if 0 <= int(text) < _NO_PLACE else None
