# Both processes run from one image. Build it with the Dockerfile and push it to your registry.
image:
  # Put before the repository. On a site without internet access, this is the one value to set.
  registry: ""
  # The image's name, with or without a registry.
  repository: a5-operator
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:0123…, to pin the image whatever its tag.
  digest: ""
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
# Such as [{name: my-registry}].
imagePullSecrets: []

# The namespaces that may run labelled pods. Empty means all. Elsewhere, such a pod is refused if it asks for NPUs.
#   namespaceSelector:
#     matchLabels: {team: training}
namespaceSelector: {}

# Try it on kind, or any cluster without NPUs. Every node of the agent then pretends to be this product.
simulate:
  # An accelerator-type, such as 950-SuperPod-Atlas-8. Empty means real hardware.
  product: ""
  # The nodes in a rack. 0 means as many as the product has.
  rackNodes: 0
  # The nodes in a super pod, likewise.
  superPodNodes: 0

operator:
  # All replicas serve the webhook. The one that holds the Lease writes.
  replicas: 2
  # Another replica takes over when the leader has been silent for this long.
  leaseSeconds: 15
  # The life of a webhook certificate. The operator or cert-manager makes the next one when a third is left.
  certificateDays: 365
  # Lets a drain take only one replica at a time. There is none for a single replica.
  podDisruptionBudget: true
  # The API server must be able to reach this port of the operator's pod.
  webhookPort: 9443
  # Serves the probes and /metrics.
  healthPort: 8080
  # A pinned pod that has not bound after this long makes its job plan again without that node.
  bindSeconds: 60
  # A node that has been NotReady for this long is lost, and jobs that consent to repair leave it.
  nodeLostSeconds: 30
  # Nothing is evicted while more than this percentage of the NPU nodes, and more than two, have failed together.
  maxFailedPercent: 10
  # Nodes stay reserved for a waiting job until the job in its way has run this long, and longer after a long wait.
  # 0 reserves none, so small jobs can starve a large one.
  reservationSeconds: 600
  # So many idle nodes in each rack are kept for repairs, and given to no new job.
  spareNodesPerRack: 0
  # A job that does not fit may preempt whole jobs of a lower PriorityClass. Kueue's jobs are left to Kueue.
  preemption: false
  # Where the replicas and the install check may run.
  nodeSelector: {}
  # Theirs too.
  tolerations: []
  # Empty means that the replicas prefer different nodes.
  affinity: {}
  # Measured in docs/development/performance.md.
  resources:
    requests:
      cpu: 100m
      memory: 256Mi

agent:
  # Where the facts about NPUs come from:
  #   auto       libdcmi.so, or /etc/hccl_rootinfo.json on a node that has no such library
  #   dcmi       libdcmi.so alone
  #   rootinfo   /etc/hccl_rootinfo.json alone
  #   simulated  invented hardware, described by /etc/a5-operator/simulated.json on the node
  driver: auto
  # A node without NPUs gets an NPUNode that says NoDriver. Narrow this to leave such nodes out.
  nodeSelector:
    kubernetes.io/os: linux
  # The default tolerates every taint. With a list of your own, a node with any other taint loses its agent.
  tolerations:
    - operator: Exists
  # Measured in docs/development/performance.md.
  resources:
    requests:
      cpu: 20m
      memory: 128Mi
  # Serves the probes and /metrics on the node's address. With 0 there are neither.
  metricsPort: 9882
  # How many agents an upgrade replaces at once. Running jobs do not need theirs.
  maxUnavailable: 10%
  # Kubelet's --root-dir, which holds device-plugins and pod-resources.
  kubeletRoot: /var/lib/kubelet
  # Holds the files that containers mount. It must survive a reboot.
  stateDirectory: /var/lib/a5-operator
  # How often the driver is asked for health and addresses.
  pollSeconds: 10
  # How often each agent renews its Lease. After two periods without a renewal, its node gets no new job.
  heartbeatSeconds: 20
  # How long a container is held before the reason is shown in its pod's status. Kubelet then asks again.
  holdSeconds: 20
  # Mounted read-only at the same path in every container that has NPUs, where the node has them.
  # A relative path is below the driver's install root. The last part may hold wildcards.
  driverMounts:
    - driver/lib64
    - driver/include
    - driver/tools
    - driver/topo
    - driver/version.info
    - /etc/ascend_install.info
    - /etc/hccn.conf
    - /etc/hixlep
    - /lib/route.conf
    - /usr/local/dcmi
    - /usr/local/bin/npu-smi
    - /usr/local/sbin/npu-smi
    - /var/queue_schedule
    - /usr/lib64/urma
    - /usr/bin/urma_admin
    - /usr/bin/urma_perftest
    - /usr/bin/urma_ping
  # Mounted into /usr/lib and /usr/lib64, where the loader finds them without LD_LIBRARY_PATH.
  # A library of the image with the same name in those directories is hidden. liburma's providers go with liburma,
  # and unless the list is empty, so does any other library of the node that the agent needed to load the driver.
  driverLibraries:
    - driver/lib64/common/*.so*
    - driver/lib64/driver/*.so*
    - /usr/lib64/libdtu.so*
    - /usr/lib64/libummu*
    - /usr/lib64/liburma*
    - /usr/lib64/libnl*

# See docs/admins/monitoring.md. The first two need the Prometheus Operator's CRDs.
metrics:
  # Scrapes both processes.
  serviceMonitor:
    enabled: false
    # Those that your Prometheus selects by.
    labels: {}
    interval: 30s
  # A PrometheusRule.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

logs:
  # json or text.
  format: json
  # debug, info or warning.
  level: info

# Keeps each agent to its own node, and pods from forging their ranks. See docs/concepts/security.md.
admissionPolicies:
  enabled: true

certManager:
  # cert-manager issues the webhook's certificate and injects its CA, and the operator only reads it.
  # cert-manager must be installed first. See docs/admins/install.md.
  enabled: false
  # An issuer of yours, which must put its CA into the Secret's ca.crt. Empty means a CA that the chart sets up.
  #   issuerRef: {kind: ClusterIssuer, name: company-ca}
  issuerRef: {}

# A Job that holds `helm install` and `helm upgrade` until the API server reaches the webhook.
installCheck:
  enabled: true
  # Below Helm's own timeout, so that the Job's log has the cause.
  seconds: 240

# Which faults take an NPU out of service. See docs/admins/health.md. A wrong value here is ignored, and shows in each
# NPUNode's condition ConfigurationValid.
health:
  # These win over the two files and over the default levels, which docs/reference/faults.md lists. Quote the codes.
  #   overrides:
  #     "8C084E00": NotHandleFault
  overrides: {}
  # The content of MindCluster's files, as in --set-file health.faultCode=faultCode.json
  faultCode: ""
  faultCustomization: ""
  # An NPU that fails so many times within the window is quarantined. 0 times turns this off.
  flapping:
    times: 3
    windowSeconds: 86400
    # The quarantine ends after this long without a fault. With 0, only `a5ctl npu release` ends it.
    releaseSeconds: 0
  # An NPU that has had a process and no pod for this long is in use outside Kubernetes, and is given to no pod.
  foreignProcessSeconds: 60
  # Reset a faulty NPU that has had no pod and no process for idleSeconds. This gives the agent hostPID.
  hotReset:
    enabled: false
    idleSeconds: 60
    # For each NPU, within the window.
    attempts: 3
    windowSeconds: 21600

# Divides NPUs into equal shares, which pods ask for as huawei.com/npu.shared. Pods on one NPU are not isolated from
# each other. See docs/admins/sharing.md.
sharing:
  # Shares the NPUs that a Node names in the annotation or label a5-operator.io/shared-npus, such as 0-3 or all.
  enabled: false
  # From 2 to 32.
  sharesPerNpu: 4
  # So much of each NPU's memory belongs to no share. The rest is divided equally.
  reservedMemoryMiB: 2048
  # The path of vCANN-RT's library on the nodes, such as /opt/enpu/vcann-rt/lib/libvruntime.so. It then limits each
  # container's memory and compute. Empty means that shares are only counted, and nothing is limited.
  library: ""
  # How vCANN-RT divides compute: fixed-share, elastic (idle time is lent to others) or best-effort (no limit).
  policy: elastic

# Agents probe their NPUs' links, and the planner avoids what the operator then suspects. See docs/admins/network.md.
networkProbes:
  enabled: false
  # How often results are gathered.
  periodSeconds: 10

# Manifests that were written for MindCluster. docs/admins/mindcluster.md has the steps for moving over.
mindcluster:
  # Pods that ask for huawei.com/npu are managed without our label if their workload has the label
  # ring-controller.atlas or a volume named ranktable, or is an AscendJob. ConfigMaps named rings-config-<job> are filled.
  enabled: false
  # Also rewrite `schedulerName: volcano` to the default scheduler, and manage those pods. Without this they get
  # ranks and a table, and Volcano chooses their nodes. Jobs for older chips are never changed.
  replaceVolcano: false
  # The namespaces in which the two above change pods. Empty means all.
  #   namespaceSelector:
  #     matchLabels: {a5-operator.io/moved: "true"}
  namespaceSelector: {}

ascendJob:
  # Run AscendJobs (mindxdl.gitee.com/v1), whenever MindCluster's own operator is not running.
  # The CRD is installed unless the cluster has it already.
  enabled: false

trainer:
  # An image with torch_npu. With one, the chart makes the ClusterTrainingRuntime torch-npu, whose TrainJobs run that
  # image unless they name another. Kubeflow Trainer must be installed first.
  runtimeImage: ""

roce:
  # The host NICs of each NPU, by physical id. The first NIC that has an address is used.
  # An NPU without an entry takes that of its id modulo 8. When this is empty, the agent reads
  # MindCluster's /user/mindx-dl/npu/npu-nic-mapping.json on the node. With neither there is no RoCE level.
  #   npuNics:
  #     - {npuId: 0, nicNames: [ens0f0, ens0f1]}
  #     - {npuId: 1, nicNames: [ens1f0]}
  npuNics: []
