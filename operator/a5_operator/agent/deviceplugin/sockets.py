"""The Unix sockets of kubelet and its device plugins."""

from pathlib import Path

import grpc

KUBELET = "kubelet.sock"
"""Kubelet's socket has this name both in device-plugins/ and in pod-resources/."""
OURS = "a5-operator.sock"
SHARES = "a5-operator-shared.sock"
MINDCLUSTER = "npu.sock"


def channel(socket: Path) -> grpc.aio.Channel:
    # Go's gRPC refuses the default authority, which would be the socket's path. A separate subchannel pool keeps a new
    # channel from inheriting the backoff of one that dialled kubelet while it was down.
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(f"unix:{socket}", options)
