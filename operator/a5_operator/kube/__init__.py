"""A Kubernetes client on raw JSON."""
