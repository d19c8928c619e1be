"""What both of kubelet's interfaces use: its sockets, and its list of which pod has which NPU."""
