"""Kubelet's device plugin protocol. `make generate` writes the Python files from the .proto file."""
