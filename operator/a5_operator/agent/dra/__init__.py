"""Dynamic Resource Allocation: the kubelet plugin, the node's ResourceSlice, and a CDI file for each claim."""
