"""Compares the operator's placement with kube-scheduler's. Nothing here imports the planner."""
