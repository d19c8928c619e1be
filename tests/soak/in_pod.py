"""Runs a5ctl with the service account's files where the soak keeps them, since the sandbox mounts nothing."""

import os

from kubernetes.aio.config import incluster_config

from a5_operator.cli.main import main

if __name__ == "__main__":
    incluster_config.SERVICE_TOKEN_FILENAME = os.environ["SOAK_TOKEN_FILE"]
    incluster_config.SERVICE_CERT_FILENAME = os.environ["SOAK_CA_FILE"]
    main()
