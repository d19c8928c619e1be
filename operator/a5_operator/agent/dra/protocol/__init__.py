"""Kubelet's gRPC protocols for DRA. `make generate` writes the Python files from the .proto files."""
