"""Kubelet's device plugin interface: the gRPC servicer, its registration, and the hold."""
