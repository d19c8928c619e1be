"""The names on an AscendJob and its pods. Manifests and scripts rely on them, so most are MindCluster's."""

from a5_operator.api import keys

API_VERSION = "mindxdl.gitee.com/v1"
CONTAINER = "ascend"
PORT_NAME = "ascendjob-port"
DEFAULT_PORT = 2222
WORKER = "Worker"
LEADERS = {"pytorch": "Master", "mindspore": "Scheduler", "tensorflow": "Chief"}

# On the job.
FRAMEWORK = "framework"
FAULT_RETRIES = "fault-retry-times"
POD_RESCHEDULING = "pod-rescheduling"
RETRIES = keys.RETRIES
"""An annotation, since MindCluster's CustomResourceDefinition would prune it from the status."""

# On its pods.
PREFIX = "training.kubeflow.org/"
OPERATOR = f"{PREFIX}operator-name"
OPERATOR_NAME = "ascendjob-controller"
JOB_NAME = f"{PREFIX}job-name"
ROLE = f"{PREFIX}replica-type"
ATTEMPT = "version"
SHAPE = keys.JOB_SHAPE
