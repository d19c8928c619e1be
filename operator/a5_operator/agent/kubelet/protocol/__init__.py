"""Kubelet's PodResources protocol. `make generate` writes the Python files from the .proto file."""
