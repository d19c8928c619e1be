# Two teams share 64 NPUs. Each is sure of 32, and may borrow what the other leaves idle.
# To share the borrowed NPUs by weight, switch on fairSharing in Kueue's configuration. See docs/admins/kueue.md.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: npu
spec: {}  # With no topologyName, Kueue decides when a job runs, and a5-operator where.
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: team-a
spec:
  cohortName: npus
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: team-a}
  fairSharing: {weight: 1}
  preemption:
    reclaimWithinCohort: Any
    withinClusterQueue: LowerPriority
  resourceGroups:
    # Kueue admits no pod that requests a resource which is not listed.
    - coveredResources: [huawei.com/npu, cpu, memory]
      flavors:
        - name: npu
          resources:
            - {name: huawei.com/npu, nominalQuota: 32}
            - {name: cpu, nominalQuota: 768}
            - {name: memory, nominalQuota: 6Ti}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: npus
  namespace: team-a
spec:
  clusterQueue: team-a
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-b
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: team-b
spec:
  cohortName: npus
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: team-b}
  fairSharing: {weight: 1}
  preemption:
    reclaimWithinCohort: Any
    withinClusterQueue: LowerPriority
  resourceGroups:
    # Kueue admits no pod that requests a resource which is not listed.
    - coveredResources: [huawei.com/npu, cpu, memory]
      flavors:
        - name: npu
          resources:
            - {name: huawei.com/npu, nominalQuota: 32}
            - {name: cpu, nominalQuota: 768}
            - {name: memory, nominalQuota: 6Ti}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: npus
  namespace: team-b
spec:
  clusterQueue: team-b
