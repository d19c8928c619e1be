apiVersion: v2
name: a5-operator
description: Ascend A5 NPUs for Kubernetes jobs, with HCCL rank tables that are checked before any container starts
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
