# Written by `make generate` from the models in a5_operator.api. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: npunodes.a5-operator.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: a5-operator.io
  scope: Cluster
  names:
    kind: NPUNode
    singular: npunode
    plural: npunodes
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Product
      type: string
      jsonPath: .status.product
    - name: NPUs
      type: integer
      jsonPath: .status.summary.npus
    - name: Healthy
      type: integer
      jsonPath: .status.summary.healthy
    - name: Used
      type: integer
      jsonPath: .status.summary.allocated
    - name: SuperPod
      type: integer
      jsonPath: .status.superPodId
    - name: Rack
      type: integer
      jsonPath: .status.rackId
    - name: Networks
      type: string
      jsonPath: .status.summary.networks
    - name: Problem
      type: string
      jsonPath: .status.conditions[?(@.status=="False")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Chip
      type: string
      jsonPath: .status.chip.name
      priority: 1
    - name: SoC
      type: string
      jsonPath: .status.chip.soc
      priority: 1
    - name: Driver
      type: string
      jsonPath: .status.driver.version
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.status=="False")].message
      priority: 1
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: 'The NPUs of the node of the same name: their ids, health, addresses and links, and who holds
          them.'
        properties:
          metadata:
            type: object
          status:
            description: The state of the node's NPUs. The node's agent writes it. While that is down, the operator
              sets Ready.
            properties:
              product:
                type: string
                description: The hardware's product name, as in the label accelerator-type. Some boards have none.
              mainboard:
                type: string
                description: The mainboard's id, in hexadecimal.
              chip:
                description: The chip of every NPU of the node.
                properties:
                  name:
                    description: The chip's name, as the driver reports it.
                    type: string
                  aiCores:
                    type: integer
                    description: The number of AI cores in one NPU.
                  memoryMiB:
                    type: integer
                    description: The memory of one NPU, in MiB.
                  soc:
                    type: string
                    description: CANN's name for the variant, such as Ascend950PR_9599.
                  architecture:
                    type: integer
                    description: CANN's NpuArch, which is 3510 on A5.
                  vectorCores:
                    type: integer
                    description: The number of vector cores in one NPU.
                  l2MiB:
                    type: integer
                    description: The L2 cache of one NPU.
                  buffersKiB:
                    description: The on-chip buffers of each core, in KiB. UB here is the Unified Buffer.
                    properties:
                      ub:
                        description: The vector unit's buffer.
                        type: integer
                      l1:
                        description: The buffer that stages the cube unit's input.
                        type: integer
                      l0a:
                        description: The buffer for the cube unit's left matrix.
                        type: integer
                      l0b:
                        description: The buffer for the cube unit's right matrix.
                        type: integer
                      l0c:
                        description: The buffer for the cube unit's result.
                        type: integer
                    required:
                    - ub
                    - l1
                    - l0a
                    - l0b
                    - l0c
                    type: object
                  source:
                    type: string
                    description: 'The source of the figures that the driver does not report: platform-file (CANN''s
                      file) or table (built in).'
                required:
                - name
                type: object
              driver:
                description: Where the agent reads the node's hardware from.
                properties:
                  source:
                    description: One of dcmi (libdcmi.so), rootinfo (the root-info file) or simulated.
                    enum:
                    - dcmi
                    - rootinfo
                    - simulated
                    type: string
                  version:
                    type: string
                    description: The driver's version.
                required:
                - source
                type: object
              topology:
                description: The topology file that reach was resolved against.
                properties:
                  path:
                    description: The file's path on the node.
                    type: string
                  digest:
                    description: The digest of the file's content. All nodes of a job must have the same digest.
                    pattern: ^sha256:[0-9a-f]{64}$
                    type: string
                required:
                - path
                - digest
                type: object
              superPodId:
                maximum: 4294967295
                minimum: 0
                type: integer
                description: The id of the node's super pod. It is absent if the node is in no super pod.
              rackId:
                maximum: 4294967295
                minimum: 0
                type: integer
                description: The id of the node's rack. It is absent if the rack is not known.
              serverIndex:
                maximum: 4294967295
                minimum: 0
                type: integer
                description: The driver's number for this server.
              npus:
                items:
                  description: One NPU.
                  properties:
                    physicalId:
                      description: 'The NPU''s position in the host: kubelet''s npu-<n> and the table''s device_id.'
                      maximum: 64
                      minimum: 0
                      type: integer
                    logicalId:
                      description: The driver's handle for the NPU in the agent's container.
                      minimum: 0
                      type: integer
                    localId:
                      description: The NPU's id in the topology file.
                      maximum: 63
                      minimum: 0
                      type: integer
                    health:
                      enum:
                      - Healthy
                      - Unhealthy
                      type: string
                      description: The NPU's health. Kubelet does not give an Unhealthy NPU to a new pod.
                    numaNode:
                      type: integer
                      description: The host's NUMA node that the NPU is attached to.
                    levels:
                      items:
                        description: An NPU on one network.
                        properties:
                          network:
                            enum: &id001
                            - Mesh
                            - UB
                            - UBG
                            - UBoE
                            - RoCE
                            type: string
                            description: Mesh is layer 0, UB layer 1, UBG and UBoE layer 2, and RoCE layer 3.
                          instance:
                            description: The net_instance_id. Only NPUs of one instance can link on this network.
                            type: string
                          addresses:
                            items:
                              description: One address, as it goes into a rank table.
                              properties:
                                type:
                                  enum:
                                  - EID
                                  - IPV4
                                  - IPV6
                                  type: string
                                  description: The table's addr_type.
                                address:
                                  description: An EID or an IP address.
                                  maxLength: 64
                                  type: string
                                ports:
                                  description: Each port is written as die/port, or as d2h for a host NIC.
                                  items:
                                    type: string
                                  maxItems: 16
                                  minItems: 1
                                  type: array
                                plane:
                                  description: The table's plane_id.
                                  type: string
                              required:
                              - type
                              - address
                              - ports
                              - plane
                              type: object
                            maxItems: 24
                            type: array
                          reach:
                            description: What the level's addresses can reach, according to the node's topology
                              file.
                            properties:
                              peers:
                                description: The local ids of the NPUs that are wired directly to this one.
                                items:
                                  type: integer
                                type: array
                              edges:
                                description: The positions of those wires in the file's edge_list.
                                items:
                                  type: integer
                                type: array
                              planes:
                                items:
                                  description: A connection to a plane. Two NPUs of one instance have a link if
                                    they have an equal entry.
                                  properties:
                                    id:
                                      description: The plane_id.
                                      type: string
                                    protocol:
                                      description: The protocol that an edge must have for this kind of address,
                                        or any.
                                      type: string
                                    ports:
                                      description: How many of the address's ports the topology file has wired.
                                      minimum: 1
                                      type: integer
                                  required:
                                  - id
                                  - protocol
                                  - ports
                                  type: object
                                type: array
                            type: object
                          missing:
                            type: string
                            description: The addresses that this level should have and lacks, and what to check.
                        required:
                        - network
                        - instance
                        type: object
                      maxItems: 5
                      type: array
                  required:
                  - physicalId
                  - logicalId
                  - localId
                  - health
                  - levels
                  type: object
                maxItems: 65
                type: array
              allocations:
                items:
                  description: The NPUs that kubelet gave to one pod.
                  properties:
                    podUid:
                      description: The pod's UID.
                      maxLength: 64
                      type: string
                    namespace:
                      description: The pod's namespace.
                      maxLength: 253
                      type: string
                    pod:
                      description: The pod's name.
                      maxLength: 253
                      type: string
                    npus:
                      description: The physical ids of the pod's NPUs.
                      items:
                        type: integer
                      maxItems: 65
                      type: array
                  required:
                  - podUid
                  - namespace
                  - pod
                  - npus
                  type: object
                type: array
              interface:
                enum:
                - DevicePlugin
                - DRA
                - None
                type: string
                description: 'How new pods get whole NPUs: DevicePlugin, which is the default, DRA, or None while
                  the node offers neither.'
              sharing:
                description: The NPUs that are divided into shares. They are not offered whole.
                properties:
                  npus:
                    description: Their physical ids. An NPU that is changing between whole and shared is among them.
                    items:
                      type: integer
                    maxItems: 65
                    type: array
                  sharesPerNpu:
                    description: The number of equal shares in each.
                    maximum: 32
                    minimum: 2
                    type: integer
                  level:
                    description: Counted shares limit nothing. Limited ones have quotas, which vCANN-RT enforces.
                    enum:
                    - Counted
                    - Limited
                    type: string
                  holders:
                    items:
                      description: The share of an NPU that kubelet gave to one container.
                      properties:
                        podUid:
                          description: The pod's UID.
                          maxLength: 64
                          type: string
                        namespace:
                          description: The pod's namespace.
                          maxLength: 253
                          type: string
                        pod:
                          description: The pod's name.
                          maxLength: 253
                          type: string
                        npu:
                          description: The NPU's physical id.
                          maximum: 64
                          minimum: 0
                          type: integer
                        slot:
                          description: Which of the NPU's shares it is.
                          minimum: 0
                          type: integer
                      required:
                      - podUid
                      - namespace
                      - pod
                      - npu
                      - slot
                      type: object
                    type: array
                  withdrawn:
                    description: Those of `npus` whose shares no new pod can get. The condition SharingReady says
                      why.
                    items:
                      type: integer
                    maxItems: 65
                    type: array
                required:
                - sharesPerNpu
                - level
                type: object
              faults:
                items:
                  description: Something that is wrong with an NPU, or with the node's driver.
                  properties:
                    npu:
                      maximum: 64
                      minimum: 0
                      type: integer
                      description: The NPU's physical id. It is absent if the fault concerns all NPUs, or an NPU
                        that was never seen.
                    code:
                      description: The driver's fault code in hexadecimal, or a word for a fault that the agent
                        found itself.
                      maxLength: 32
                      type: string
                    level:
                      description: The fault's level, which decides how it is handled.
                      maxLength: 32
                      type: string
                    disrupts:
                      description: True if the driver has reported a fault that a running job does not survive.
                        Only such faults evict pods.
                      type: boolean
                    network:
                      enum: *id001
                      type: string
                      description: 'For a port''s fault: the network that the NPU has lost, wholly or in part.'
                    message:
                      description: A description of the fault.
                      maxLength: 512
                      type: string
                    since:
                      description: When the fault began, in Unix seconds.
                      type: integer
                  required:
                  - code
                  - level
                  - since
                  type: object
                maxItems: 1024
                type: array
              summary:
                description: Figures for the columns of kubectl get.
                properties:
                  npus:
                    description: How many NPUs the node should have.
                    type: integer
                  healthy:
                    description: How many NPUs are Healthy.
                    type: integer
                  allocated:
                    description: How many NPUs are allocated to pods.
                    type: integer
                  networks:
                    description: The networks on which every NPU has an address.
                    type: string
                type: object
              heartbeatSeconds:
                maximum: 3600
                minimum: 1
                type: integer
                description: How often the agent renews its Lease. It is absent if the agent sends no heartbeat.
              conditions:
                items:
                  description: One aspect of the object's state.
                  properties:
                    type:
                      description: The name of the condition, such as Ready.
                      maxLength: 64
                      type: string
                    status:
                      description: Whether the condition is true.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, as one CamelCase word for programs.
                      maxLength: 64
                      type: string
                    message:
                      description: What is needed, what was found and what to do.
                      maxLength: 4096
                      type: string
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The metadata.generation that the condition describes.
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
            type: object
          apiVersion:
            type: string
          kind:
            type: string
        required:
        - metadata
        type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ranktables.a5-operator.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: a5-operator.io
  scope: Namespaced
  names:
    kind: RankTable
    singular: ranktable
    plural: ranktables
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.summary.phase
    - name: Reason
      type: string
      jsonPath: .status.summary.reason
    - name: Pods
      type: integer
      jsonPath: .spec.pods
    - name: Ranks
      type: integer
      jsonPath: .status.ranks
    - name: Racks
      type: integer
      jsonPath: .status.plan.racks
    - name: SuperPods
      type: integer
      jsonPath: .status.plan.superPods
    - name: Scale-out
      type: string
      jsonPath: .status.scaleOut
    - name: Generation
      type: integer
      jsonPath: .status.generation
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Failure
      type: string
      jsonPath: .status.summary.failure
      priority: 1
    - name: Attempt
      type: integer
      jsonPath: .status.attempt.number
      priority: 1
    - name: Bytes
      type: integer
      jsonPath: .status.size
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: The HCCL rank table of one gang, and how far that gang has come.
        properties:
          metadata:
            type: object
          spec:
            description: What the workload asks for. The operator copies it here; change the workload instead.
            properties:
              workload:
                description: The workload that owns the table.
                properties:
                  apiVersion:
                    description: Its group and version.
                    type: string
                  kind:
                    description: Such as Job or StatefulSet.
                    type: string
                  name:
                    description: In the RankTable's namespace.
                    maxLength: 253
                    type: string
                  part:
                    type: string
                    description: Which replica or group, for a workload that has several gangs.
                  parent:
                    type: string
                    description: The kind and name of the RayJob or RayService that has made the workload, such
                      as RayJob/train.
                required: &id002
                - kind
                - name
                type: object
              pods:
                description: The size of the gang.
                minimum: 0
                type: integer
              podSets:
                description: The gang's pods. Their needs are those of the admitted pods, or of the template until
                  a role has a pod.
                items:
                  description: Pods of one role that need the same of a node.
                  properties:
                    name:
                      description: The role, or main for a workload that has none.
                      type: string
                    count:
                      description: How many pods.
                      minimum: 0
                      type: integer
                    needs:
                      description: What each pod needs of its node. Pod affinity, topology spread and volumes are
                        read from the pods alone.
                      properties:
                        npus:
                          description: How many NPUs.
                          minimum: 0
                          type: integer
                        resources:
                          additionalProperties:
                            type: integer
                          description: Its other requests, with cpu in millicores.
                          type: object
                        hostPorts:
                          description: Its host ports, written port/protocol, and with @address where the pod names
                            one.
                          items:
                            type: string
                          type: array
                        nodeSelector:
                          description: Its nodeSelector.
                          items:
                            description: One expression of a selector.
                            properties:
                              key:
                                description: The label or field.
                                type: string
                              operator:
                                description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                type: string
                              values:
                                description: What the operator compares with.
                                items:
                                  type: string
                                type: array
                            required: &id001
                            - key
                            - operator
                            type: object
                          type: array
                        nodeAffinity:
                          items:
                            description: One term of a required node affinity.
                            properties:
                              matchExpressions:
                                description: The requirements on the node's labels.
                                items:
                                  description: One expression of a selector.
                                  properties:
                                    key:
                                      description: The label or field.
                                      type: string
                                    operator:
                                      description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                      type: string
                                    values:
                                      description: What the operator compares with.
                                      items:
                                        type: string
                                      type: array
                                  required: *id001
                                  type: object
                                type: array
                              matchFields:
                                description: The requirements on the node's name.
                                items:
                                  description: One expression of a selector.
                                  properties:
                                    key:
                                      description: The label or field.
                                      type: string
                                    operator:
                                      description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                      type: string
                                    values:
                                      description: What the operator compares with.
                                      items:
                                        type: string
                                      type: array
                                  required: *id001
                                  type: object
                                type: array
                            type: object
                          type: array
                          description: Its required node affinity, of which one term must match.
                        tolerations:
                          description: Its tolerations.
                          items:
                            description: A taint that the pod tolerates.
                            properties:
                              key:
                                description: Absent for any key.
                                type: string
                              value:
                                type: string
                                description: Absent for any value.
                              effect:
                                description: Absent for any effect.
                                type: string
                            type: object
                          type: array
                        antiAffinity:
                          description: Its required anti-affinity.
                          items:
                            description: The pod shares no topology domain with pods that match.
                            properties:
                              selector:
                                description: The requirements on those pods' labels.
                                items:
                                  description: One expression of a selector.
                                  properties:
                                    key:
                                      description: The label or field.
                                      type: string
                                    operator:
                                      description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                      type: string
                                    values:
                                      description: What the operator compares with.
                                      items:
                                        type: string
                                      type: array
                                  required: *id001
                                  type: object
                                type: array
                              namespaces:
                                items:
                                  type: string
                                type: array
                                description: Their namespaces. Absent for any.
                              topologyKey:
                                description: The node label whose values are the domains.
                                type: string
                              namespaceSelector:
                                description: The namespaces that match these count too.
                                items:
                                  description: One expression of a selector.
                                  properties:
                                    key:
                                      description: The label or field.
                                      type: string
                                    operator:
                                      description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                      type: string
                                    values:
                                      description: What the operator compares with.
                                      items:
                                        type: string
                                      type: array
                                  required: *id001
                                  type: object
                                type: array
                            type: object
                          type: array
                        privileged:
                          description: A privileged pod sees every NPU, so it needs the whole node.
                          type: boolean
                        jobPorts:
                          description: On the host's network, the ports of its launcher and of HCCL. No other job
                            on the node may take them.
                          items:
                            description: Some TCP ports.
                            properties:
                              first:
                                description: The first of them.
                                type: integer
                              last:
                                description: The last of them.
                                type: integer
                            required: &id003
                            - first
                            - last
                            type: object
                          type: array
                        claim:
                          items:
                            description: One request of a ResourceClaim for NPUs.
                            properties:
                              count:
                                description: How many NPUs.
                                minimum: 1
                                type: integer
                              meshGroup:
                                type: integer
                                description: The NPUs of all requests with this number must lie in one mesh. Absent
                                  for a request with no constraint.
                            required: &id004
                            - count
                            type: object
                          type: array
                          description: The requests of the ResourceClaim through which it gets its NPUs. Absent
                            if it asks for huawei.com/npu.
                      required: &id005
                      - npus
                      type: object
                    superPodBlock:
                      type: integer
                      description: The role's own block size, where the roles differ in theirs.
                    rackBlock:
                      type: integer
                      description: The same for racks.
                  required:
                  - name
                  - count
                  - needs
                  type: object
                maxItems: 64
                type: array
              members:
                items:
                  description: The workload that owns the table.
                  properties:
                    apiVersion:
                      description: Its group and version.
                      type: string
                    kind:
                      description: Such as Job or StatefulSet.
                      type: string
                    name:
                      description: In the RankTable's namespace.
                      maxLength: 253
                      type: string
                    part:
                      type: string
                      description: Which replica or group, for a workload that has several gangs.
                    parent:
                      type: string
                      description: The kind and name of the RayJob or RayService that has made the workload, such
                        as RayJob/train.
                  required: *id002
                  type: object
                maxItems: 64
                type: array
                description: The Deployments and StatefulSets whose replicas make up a group of pods.
              submitted:
                type: string
                description: When the workload, or a group's first pod, was created. Among equal priorities, the
                  oldest job goes first.
              priority:
                type: integer
                description: The highest priority among the gang's pods. Absent if that is 0.
              quota:
                description: Absent unless the namespace has a ResourceQuota, and the workload wants pods.
                properties:
                  priority:
                    description: The pods' priority.
                    type: integer
                  podSets:
                    description: The gang's pods.
                    items:
                      description: Pods of one role, as a ResourceQuota counts them.
                      properties:
                        name:
                          description: The role, or main for a workload that has none.
                          type: string
                        count:
                          description: How many pods.
                          minimum: 0
                          type: integer
                        usage:
                          additionalProperties:
                            type: integer
                          description: What each pod takes, by a ResourceQuota's names, with cpu in millicores.
                          type: object
                        scopes:
                          additionalProperties:
                            type: string
                          description: The quota scopes that the pods are in. PriorityClass has the class's name
                            as its value.
                          type: object
                        template:
                          description: A digest of what the template asks for. The figures, which are an admitted
                            pod's, last while it stays.
                          type: string
                      required:
                      - name
                      - count
                      type: object
                    maxItems: 64
                    type: array
                  endless:
                    type: boolean
                    description: True if the pods are servers, behind which no quota is reserved.
                  obstacle:
                    maxLength: 4096
                    type: string
                    description: Why the gang could not start even with its quota. It then goes last, and reserves
                      nothing.
                type: object
              scaleOut:
                enum:
                - auto
                - ubg
                - uboe
                - roce
                - uboe-or-ubg
                type: string
                description: The scale-out level to add. auto takes the first that links every pair.
              placement:
                enum:
                - required
                - preferred
                - 'off'
                type: string
                description: Whether the job waits for its blocks, may give them up, or is not planned.
              superPodBlock:
                type: integer
                description: So many NPUs with consecutive ranks share a super pod.
              rackBlock:
                type: integer
                description: So many NPUs with consecutive ranks share a rack.
              oneMemoryDomain:
                description: The job stays in one UB memory domain.
                type: boolean
              rankTable:
                description: False for placement alone.
                type: boolean
              tableVariable:
                description: False if the table is delivered without the variable RANK_TABLE_FILE.
                type: boolean
              preflight:
                description: An all-reduce must pass before the command starts.
                type: boolean
              hcclLogs:
                description: HCCL writes its log to the container's output.
                type: boolean
              retryUserErrors:
                description: Retries go on after an error that would only repeat.
                type: boolean
              repair:
                description: The job consents to being evicted from faulty hardware, and to a restart of all pods
                  when it loses a rank.
                type: boolean
              restart:
                enum:
                - recreate
                - in-place
                type: string
                description: Whether a restart makes all pods again, or restarts the command in the healthy ones.
              maxRestarts:
                description: How often a crash or a hang leads to a restart in place.
                type: integer
              hangSeconds:
                type: integer
                description: The gang hangs when no rank has made progress for this long.
              checkpointSignal:
                type: string
                description: The signal that the workers get before a planned move.
              checkpointSeconds:
                description: How long they then have to save.
                type: integer
            required:
            - workload
            - pods
            type: object
          status:
            description: Generation and the fields after it describe the table that was last published.
            properties:
              phase:
                enum:
                - Waiting
                - Blocked
                - Ready
                - Finished
                type: string
                description: Containers start only while it is Ready. Blocked needs someone to act.
              reason:
                maxLength: 64
                type: string
                description: The reason of the Ready condition.
              summary:
                description: What `kubectl get` shows.
                properties:
                  phase:
                    description: The phase, or Degraded if it is Ready but the job has a fault that it does not
                      survive, or lacks a supervisor.
                    maxLength: 16
                    type: string
                  reason:
                    maxLength: 64
                    type: string
                    description: The reason of the Ready condition, or in that case of the Degraded one.
                  failure:
                    maxLength: 16
                    type: string
                    description: hardware for such a fault, hang after a hang, or else the class of the diagnosis.
                      crash if it has none.
                required:
                - phase
                type: object
              conditions:
                items:
                  description: One aspect of the object's state.
                  properties:
                    type:
                      description: The name of the condition, such as Ready.
                      maxLength: 64
                      type: string
                    status:
                      description: Whether the condition is true.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, as one CamelCase word for programs.
                      maxLength: 64
                      type: string
                    message:
                      description: What is needed, what was found and what to do.
                      maxLength: 4096
                      type: string
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The metadata.generation that the condition describes.
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              plan:
                description: The node of each pod. Unless the plan has lapsed, no other job is planned onto what
                  it reserves.
                properties:
                  state:
                    enum:
                    - Active
                    - Abandoned
                    - Repairing
                    - Lapsed
                    type: string
                    description: 'Active: pods are pinned to these nodes. Abandoned: they are being removed, and
                      the job is then planned afresh.

                      Repairing: the same, but the next plan keeps as many of these nodes as it can. Lapsed: the
                      repair has waited so

                      long for a node that other jobs may have these.'
                  nodes:
                    description: By pod rank. Empty for a rank that will need no new pod, since the job has begun
                      to finish.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 8192
                    type: array
                  racks:
                    type: integer
                    description: How many racks it uses.
                  superPods:
                    type: integer
                    description: How many super pods it uses.
                  summary:
                    description: The plan in words.
                    type: string
                  revision:
                    type: string
                    description: The revision of the pods that it is for, where the workload has revisions.
                  abandoned:
                    description: True in every state but Active.
                    type: boolean
                  repair:
                    description: True in the states Repairing and Lapsed.
                    type: boolean
                  refusedAt:
                    type: integer
                    description: The Unix time at which the repair first found no node.
                  lapsed:
                    description: True in the state Lapsed.
                    type: boolean
                  desertedAt:
                    type: integer
                    description: The Unix time since which none of the job's pods has been on its nodes, while some
                      are missing.
                  plannedAt:
                    type: integer
                    description: The Unix time at which the job got its nodes. Reservations behind the job count
                      from then.
                  endsAt:
                    type: integer
                    description: The Unix time by which activeDeadlineSeconds will have ended the pods, with their
                      grace period.
                  endless:
                    type: boolean
                    description: True if the pods are servers, behind which no nodes are reserved.
                  priority:
                    description: The pods' priority.
                    type: integer
                  submitted:
                    description: When the workload was created. With the priority, this is its place in the queue.
                    type: string
                  npusPerPod:
                    description: The NPUs that it reserves for each pod.
                    minimum: 0
                    type: integer
                  resources:
                    additionalProperties:
                      type: integer
                    description: Each pod's other requests, with cpu in millicores.
                    type: object
                  hostPorts:
                    description: Each pod's host ports, written port/protocol.
                    items:
                      type: string
                    type: array
                  labels:
                    additionalProperties:
                      type: string
                    description: The labels of one pod, for other jobs' affinity and spread.
                    type: object
                  podSets:
                    items:
                      description: Consecutive pod ranks for which a plan reserves the same.
                      properties:
                        count:
                          description: How many pods.
                          maximum: 8192
                          minimum: 0
                          type: integer
                        needs:
                          description: What each pod needs of its node. Pod affinity, topology spread and volumes
                            are read from the pods alone.
                          properties:
                            npus:
                              description: How many NPUs.
                              minimum: 0
                              type: integer
                            resources:
                              additionalProperties:
                                type: integer
                              description: Its other requests, with cpu in millicores.
                              type: object
                            hostPorts:
                              description: Its host ports, written port/protocol, and with @address where the pod
                                names one.
                              items:
                                type: string
                              type: array
                            nodeSelector:
                              description: Its nodeSelector.
                              items:
                                description: One expression of a selector.
                                properties:
                                  key:
                                    description: The label or field.
                                    type: string
                                  operator:
                                    description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                    type: string
                                  values:
                                    description: What the operator compares with.
                                    items:
                                      type: string
                                    type: array
                                required: *id001
                                type: object
                              type: array
                            nodeAffinity:
                              items:
                                description: One term of a required node affinity.
                                properties:
                                  matchExpressions:
                                    description: The requirements on the node's labels.
                                    items:
                                      description: One expression of a selector.
                                      properties:
                                        key:
                                          description: The label or field.
                                          type: string
                                        operator:
                                          description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                          type: string
                                        values:
                                          description: What the operator compares with.
                                          items:
                                            type: string
                                          type: array
                                      required: *id001
                                      type: object
                                    type: array
                                  matchFields:
                                    description: The requirements on the node's name.
                                    items:
                                      description: One expression of a selector.
                                      properties:
                                        key:
                                          description: The label or field.
                                          type: string
                                        operator:
                                          description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                          type: string
                                        values:
                                          description: What the operator compares with.
                                          items:
                                            type: string
                                          type: array
                                      required: *id001
                                      type: object
                                    type: array
                                type: object
                              type: array
                              description: Its required node affinity, of which one term must match.
                            tolerations:
                              description: Its tolerations.
                              items:
                                description: A taint that the pod tolerates.
                                properties:
                                  key:
                                    description: Absent for any key.
                                    type: string
                                  value:
                                    type: string
                                    description: Absent for any value.
                                  effect:
                                    description: Absent for any effect.
                                    type: string
                                type: object
                              type: array
                            antiAffinity:
                              description: Its required anti-affinity.
                              items:
                                description: The pod shares no topology domain with pods that match.
                                properties:
                                  selector:
                                    description: The requirements on those pods' labels.
                                    items:
                                      description: One expression of a selector.
                                      properties:
                                        key:
                                          description: The label or field.
                                          type: string
                                        operator:
                                          description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                          type: string
                                        values:
                                          description: What the operator compares with.
                                          items:
                                            type: string
                                          type: array
                                      required: *id001
                                      type: object
                                    type: array
                                  namespaces:
                                    items:
                                      type: string
                                    type: array
                                    description: Their namespaces. Absent for any.
                                  topologyKey:
                                    description: The node label whose values are the domains.
                                    type: string
                                  namespaceSelector:
                                    description: The namespaces that match these count too.
                                    items:
                                      description: One expression of a selector.
                                      properties:
                                        key:
                                          description: The label or field.
                                          type: string
                                        operator:
                                          description: In, NotIn, Exists, DoesNotExist, Gt or Lt.
                                          type: string
                                        values:
                                          description: What the operator compares with.
                                          items:
                                            type: string
                                          type: array
                                      required: *id001
                                      type: object
                                    type: array
                                type: object
                              type: array
                            privileged:
                              description: A privileged pod sees every NPU, so it needs the whole node.
                              type: boolean
                            jobPorts:
                              description: On the host's network, the ports of its launcher and of HCCL. No other
                                job on the node may take them.
                              items:
                                description: Some TCP ports.
                                properties:
                                  first:
                                    description: The first of them.
                                    type: integer
                                  last:
                                    description: The last of them.
                                    type: integer
                                required: *id003
                                type: object
                              type: array
                            claim:
                              items:
                                description: One request of a ResourceClaim for NPUs.
                                properties:
                                  count:
                                    description: How many NPUs.
                                    minimum: 1
                                    type: integer
                                  meshGroup:
                                    type: integer
                                    description: The NPUs of all requests with this number must lie in one mesh.
                                      Absent for a request with no constraint.
                                required: *id004
                                type: object
                              type: array
                              description: The requests of the ResourceClaim through which it gets its NPUs. Absent
                                if it asks for huawei.com/npu.
                          required: *id005
                          type: object
                        labels:
                          additionalProperties:
                            type: string
                          description: The labels of the first of them, for other jobs' affinity and spread.
                          type: object
                      required:
                      - count
                      - needs
                      type: object
                    maxItems: 64
                    type: array
                    description: What it reserves in rank order, where the four fields above do not say all. Those
                      then cover the largest pod.
                required:
                - nodes
                - summary
                - priority
                - submitted
                - npusPerPod
                type: object
              replans:
                description: How often a plan had to be given up.
                type: integer
              bindTimeouts:
                description: How many plans in a row ended because a pod did not bind.
                type: integer
              pausedUntil:
                type: integer
                description: After several such plans, the Unix time before which there is no next one.
              avoided:
                additionalProperties:
                  type: integer
                description: Nodes on which a pod did not bind in time, and the Unix time until which plans leave
                  them out.
                type: object
              exceedsCluster:
                type: boolean
                description: True while the job waits for nodes, and would not fit even on the idle cluster.
              noNodesSince:
                type: integer
                description: The Unix time since which a job that had started has found no nodes to go on with.
              faults:
                description: The faults of the job's hardware now, or those that it is being repaired for.
                items:
                  description: A fault of one of the job's NPUs, or of a whole node.
                  properties:
                    pod:
                      description: The name of the pod on it.
                      maxLength: 253
                      type: string
                    podRank:
                      description: That pod's place in the gang.
                      type: integer
                    rank:
                      type: integer
                      description: The NPU's rank id.
                    node:
                      description: The node's name.
                      maxLength: 253
                      type: string
                    npu:
                      type: integer
                      description: The physical id.
                    code:
                      description: As on the NPUNode, or a word for the node's state.
                      type: string
                    message:
                      description: The fault in words.
                      type: string
                    disrupts:
                      description: The job does not survive it.
                      type: boolean
                    since:
                      description: Unix seconds.
                      type: integer
                  required:
                  - pod
                  - podRank
                  - node
                  - code
                  - disrupts
                  - since
                  type: object
                maxItems: 32
                type: array
              repairs:
                description: How often its pods were restarted to leave a faulty or drained node.
                type: integer
              preemptions:
                description: How often it gave up its nodes to a job of higher priority.
                type: integer
              preempted:
                description: The job has given way to one of higher priority, and has not had nodes since.
                properties:
                  at:
                    description: The Unix time at which it did.
                    type: integer
                  by:
                    description: The UID of that job's RankTable.
                    maxLength: 64
                    type: string
                  message:
                    description: The same in words.
                    maxLength: 2048
                    type: string
                required:
                - at
                - by
                - message
                type: object
              preempting:
                description: The jobs that this job waits to replace. What they free goes to no job of the same
                  or a lower priority.
                properties:
                  priority:
                    description: This job's priority.
                    type: integer
                  victims:
                    description: If there are more than fit here, they are listed in turn.
                    items:
                      description: A job of lower priority that is to give up its nodes.
                      properties:
                        uid:
                          description: The UID of its RankTable.
                          maxLength: 64
                          type: string
                        name:
                          maxLength: 253
                          type: string
                          description: The name of its RankTable, if that is in this namespace.
                        npus:
                          description: How many NPUs it held.
                          type: integer
                        holding:
                          description: 'Reserved: it had stopped, and had no pods on its nodes. Stopped: it restarts
                            in place, and its pods waited for a

                            repair. Running: it ran, or was starting. A job that has got further since then does
                            not give way.'
                          enum:
                          - Reserved
                          - Stopped
                          - Running
                          type: string
                        preemptions:
                          description: Its status.preemptions when it was chosen. It has given way once that has
                            risen.
                          type: integer
                      required:
                      - uid
                      - npus
                      - holding
                      type: object
                    maxItems: 128
                    type: array
                required:
                - priority
                - victims
                type: object
              stuckPods:
                items:
                  description: A pod that stayed terminating, so that the job went on without it. Its processes
                    may still have the NPUs.
                  properties:
                    uid:
                      description: The pod's UID.
                      maxLength: 64
                      type: string
                    node:
                      description: The node's name.
                      maxLength: 253
                      type: string
                    npus:
                      description: How many NPUs count as used in its place, because it was deleted by force. Otherwise
                        0.
                      minimum: 0
                      type: integer
                    until:
                      description: The Unix time until which they do, and the job keeps away from the node.
                      type: integer
                  required:
                  - uid
                  - node
                  - npus
                  - until
                  type: object
                maxItems: 32
                type: array
              diagnosis:
                description: The first cause of the job's latest failure. It rests on text that the job wrote.
                properties:
                  pod:
                    maxLength: 253
                    type: string
                    description: The pod's name.
                  node:
                    maxLength: 253
                    type: string
                    description: The node's name.
                  rack:
                    type: integer
                    description: The rack's id.
                  npu:
                    type: integer
                    description: The physical id.
                  rank:
                    type: integer
                    description: The rank id.
                  code:
                    maxLength: 64
                    type: string
                    description: CANN's error code.
                  class:
                    description: user, transient, network, hardware, unknown, or none when there is no CANN error.
                    maxLength: 16
                    type: string
                  remoteRank:
                    type: integer
                    description: The other end's rank in that communicator, as printed.
                  peerDevice:
                    maxLength: 4096
                    type: string
                    description: The other end's layer 0 net_instance_id/local_id, as printed.
                  peer:
                    description: The other end.
                    properties:
                      pod:
                        maxLength: 253
                        type: string
                        description: The pod's name.
                      node:
                        maxLength: 253
                        type: string
                        description: The node's name.
                      rack:
                        type: integer
                        description: The rack's id.
                      npu:
                        type: integer
                        description: The physical id.
                      rank:
                        type: integer
                        description: The rank id.
                    type: object
                  advice:
                    description: What to do.
                    maxLength: 4096
                    type: string
                  message:
                    description: All of it in words.
                    maxLength: 4096
                    type: string
                  generation:
                    description: The generation of the table that the pods had.
                    type: integer
                  restarts:
                    description: The restarts of the container that had restarted most.
                    type: integer
                  failedAt:
                    description: The Unix time of the last failure that it covers.
                    type: integer
                  repeats:
                    description: How many attempts in a row ended with this code.
                    type: integer
                  final:
                    description: True if a retry would fail in the same way, so that none is spent.
                    type: boolean
                required:
                - class
                - advice
                - message
                - generation
                - failedAt
                type: object
              failedAt:
                type: integer
                description: The Unix time of the last failure of a container that the operator has acted on.
              attempt:
                description: One run of the command in all pods of a job that restarts in place. Every pod's supervisor
                  follows it.
                properties:
                  number:
                    description: A5_ATTEMPT in the containers.
                    minimum: 0
                    type: integer
                  state:
                    enum:
                    - Running
                    - Saving
                    - Freezing
                    - Stopping
                    - Stopped
                    - Succeeded
                    - Failed
                    type: string
                    description: 'Saving: the workers have the checkpoint signal. Freezing: all ranks of a hung
                      gang are being paused. Stopping:

                      the processes are being ended. Stopped: none is left. Succeeded and Failed: the containers
                      exit.'
                  since:
                    description: The Unix time at which that state began.
                    type: integer
                  message:
                    description: Why the attempt ends.
                    maxLength: 2048
                    type: string
                  exitCode:
                    description: That of the first command that failed.
                    type: integer
                  restarts:
                    description: How many of maxRestarts the job's own failures have used.
                    type: integer
                  suspects:
                    description: The nodes of the ranks that differed, if the last attempt to end had hung.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 16
                    type: array
                required:
                - number
                - state
                - since
                type: object
              interruptions:
                description: The last few, oldest first.
                items:
                  description: A time at which a running job lost a rank.
                  properties:
                    at:
                      description: The Unix time at which the operator learned of it.
                      type: integer
                    cause:
                      enum:
                      - Crash
                      - Hang
                      - HardwareFault
                      - Eviction
                      - Quarantine
                      - Other
                      type: string
                      description: The first cause. Eviction also stands for a drain, a preemption and a deleted
                        pod.
                    message:
                      description: The cause in words.
                      maxLength: 2048
                      type: string
                    pod:
                      maxLength: 253
                      type: string
                      description: The pod in which it began. For a hang, that of the first rank that differs.
                    node:
                      maxLength: 253
                      type: string
                      description: For a hang, that rank's node.
                    npu:
                      type: integer
                      description: For a hang, the physical id of that rank's NPU.
                    rank:
                      type: integer
                      description: For a hang, that rank's id.
                    generation:
                      description: The generation of the table that the pods had.
                      type: integer
                    seconds:
                      type: integer
                      description: How long it took until the job ran again, or ended. It is absent until then.
                  required:
                  - at
                  - cause
                  - message
                  - generation
                  type: object
                maxItems: 8
                type: array
              npuSeconds:
                description: Where the job's time has gone, in seconds times its NPUs. The time since `since` is
                  not in the sums yet.
                properties:
                  activity:
                    enum:
                    - Queued
                    - Starting
                    - Running
                    - Recovering
                    type: string
                    description: What the job is doing now. It is absent while the job is suspended, and once it
                      has ended.
                  since:
                    description: The Unix time at which that began.
                    type: integer
                  npus:
                    description: How many NPUs the job has asked for since then.
                    type: integer
                  queued:
                    description: Until the job had its nodes.
                    type: integer
                  starting:
                    description: From then until it ran.
                    type: integer
                  running:
                    description: While its table was Ready and, where it restarts in place, an attempt ran.
                    type: integer
                  recovering:
                    description: From each interruption until it ran again.
                    type: integer
                required:
                - since
                - npus
                type: object
              generation:
                description: Rises whenever the pods or the bytes change. 0 until the first table.
                type: integer
              pods:
                items:
                  description: One pod of the table. Its position in the list is its pod rank.
                  properties:
                    uid:
                      description: The pod's UID.
                      maxLength: 64
                      type: string
                    node:
                      description: The node's name.
                      maxLength: 253
                      type: string
                    npus:
                      description: Physical ids, ascending and joined by commas.
                      pattern: ^[0-9]{1,2}(,[0-9]{1,2})*$
                      type: string
                  required:
                  - uid
                  - node
                  - npus
                  type: object
                maxItems: 8192
                type: array
              ranks:
                type: integer
                description: How many NPUs the table lists.
              networks:
                description: The levels that the table has.
                items:
                  enum: &id006
                  - Mesh
                  - UB
                  - UBG
                  - UBoE
                  - RoCE
                  type: string
                type: array
              scaleOut:
                enum: *id006
                type: string
                description: The scale-out level that was chosen, if any.
              digest:
                pattern: ^sha256:[0-9a-f]{64}$
                type: string
                description: The digest of the table's bytes.
              size:
                description: The table's length in bytes.
                maximum: 1073741824
                minimum: 0
                type: integer
              chunks:
                description: The RankTableChunks that, joined in this order, are the table packed with zstd.
                items:
                  maxLength: 253
                  type: string
                maxItems: 256
                type: array
              addresses:
                additionalProperties:
                  description: A table's addresses on one network, and nothing else of it.
                  properties:
                    count:
                      description: How many there are.
                      type: integer
                    digest:
                      description: The digest of the addresses, in rank order.
                      type: string
                  required:
                  - count
                  - digest
                  type: object
                description: By network. A running job restarts if a digest changes while its count stays.
                type: object
            type: object
          apiVersion:
            type: string
          kind:
            type: string
        required:
        - metadata
        - spec
        type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ranktablechunks.a5-operator.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: a5-operator.io
  scope: Namespaced
  names:
    kind: RankTableChunk
    singular: ranktablechunk
    plural: ranktablechunks
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A part of a RankTable's packed bytes. Read the whole with a5ctl ranktable get.
        properties:
          metadata:
            type: object
          spec:
            description: Cannot be changed.
            properties:
              data:
                description: At most 512 KiB of the packed table, in base64.
                maxLength: 699052
                type: string
                x-kubernetes-validations:
                - message: a chunk cannot be changed
                  rule: self == oldSelf
            required:
            - data
            type: object
          apiVersion:
            type: string
          kind:
            type: string
        required:
        - metadata
        - spec
        type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: npuprobes.a5-operator.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: a5-operator.io
  scope: Cluster
  names:
    kind: NPUProbe
    singular: npuprobe
    plural: npuprobes
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Status
      type: string
      jsonPath: .status.summary
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: The network probes of the node of the same name.
        properties:
          metadata:
            type: object
          spec:
            description: What the node should probe. The operator writes it.
            properties:
              periodSeconds:
                description: How often the results are collected, in seconds.
                minimum: 0.1
                type: number
              targets:
                items:
                  description: One probe, from an address of an NPU on this node to an address of a peer.
                  properties:
                    network:
                      enum: &id001
                      - Mesh
                      - UB
                      - UBG
                      - UBoE
                      - RoCE
                      type: string
                      description: The network that the probe crosses.
                    npu:
                      description: The sender's physical id.
                      maximum: 64
                      minimum: 0
                      type: integer
                    plane:
                      description: 'The plane''s id. For a direct wire, this is # followed by the wire''s position
                        in the topology file''s edge_list.'
                      type: string
                    peerNode:
                      description: The name of the peer's node.
                      maxLength: 253
                      type: string
                    peerNpu:
                      description: The peer's physical id.
                      maximum: 64
                      minimum: 0
                      type: integer
                    address:
                      description: The peer's address. It is empty for a direct wire, whose ports only the node's
                        topology file knows.
                      maxLength: 64
                      type: string
                  required:
                  - network
                  - npu
                  - plane
                  - peerNode
                  - peerNpu
                  type: object
                maxItems: 6240
                type: array
              wiredAddresses:
                additionalProperties:
                  type: string
                description: The addresses of other nodes' NPUs that are wired directly to this node's NPUs, by
                  local id/die/port.
                type: object
            type: object
          status:
            description: The probe results. Only the node's agent writes them, and only when a state changes.
            properties:
              observedGeneration:
                type: integer
                description: The metadata.generation whose targets these results are for.
              summary:
                description: A short summary of the results.
                type: string
              levels:
                items:
                  description: Whether a network is being probed. In any state but Probing, nothing is known about
                    its health.
                  properties:
                    network:
                      enum: *id001
                      type: string
                      description: The network that this entry describes.
                    state:
                      enum:
                      - Probing
                      - NoPeers
                      - NotSupported
                      - Failed
                      - Refused
                      type: string
                      description: The state of the probes. Only Probing gives results.
                    message:
                      description: The reason for the state, in words.
                      maxLength: 4096
                      type: string
                  required:
                  - network
                  - state
                  type: object
                maxItems: 5
                type: array
              failing:
                items:
                  description: A target that fails, with the figures of the period in which that was found.
                  properties:
                    pair:
                      description: 'The pair''s name: its network, npu, plane, peerNode and peerNpu, separated by
                        spaces.'
                      type: string
                    symptom:
                      enum:
                      - Dead
                      - Lossy
                      - Slow
                      type: string
                      description: How the pair fails.
                    lossPercent:
                      description: The percentage of the probes sent that were lost.
                      maximum: 100
                      minimum: 0
                      type: integer
                    delayMicroseconds:
                      type: integer
                      description: The round-trip time.
                  required:
                  - pair
                  - symptom
                  - lossPercent
                  type: object
                maxItems: 6240
                type: array
              unproven:
                description: The pairs on probed networks that have no result. Every other pair that is not in failing
                  has answered.
                items:
                  type: string
                maxItems: 6240
                type: array
              uboeEids:
                additionalProperties:
                  type: string
                description: The EID of each UBoE IP address. The driver probes by EID, but a rank table has only
                  the IP address.
                type: object
            type: object
          apiVersion:
            type: string
          kind:
            type: string
        required:
        - metadata
        type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: networkfaults.a5-operator.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: a5-operator.io
  scope: Cluster
  names:
    kind: NetworkFault
    singular: networkfault
    plural: networkfaults
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Network
      type: string
      jsonPath: .spec.network
    - name: Scope
      type: string
      jsonPath: .spec.scope
    - name: Suspect
      type: string
      jsonPath: .spec.suspect
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .spec.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A part of a network that failing probes point to. It is deleted when they pass again.
        properties:
          metadata:
            type: object
          spec:
            description: The suspected part of the network. The operator writes it.
            properties:
              network:
                enum:
                - Mesh
                - UB
                - UBG
                - UBoE
                - RoCE
                type: string
                description: The network that is suspected.
              nodes:
                description: The nodes that new jobs avoid if they need this network.
                items:
                  maxLength: 253
                  type: string
                type: array
              message:
                description: A description of what the probes found.
                maxLength: 4096
                type: string
              scope:
                enum:
                - Port
                - NPU
                - Node
                - Rack
                - SuperPod
                type: string
                description: The kind of part that is suspected, from one port up to a super pod.
                default: Node
              suspect:
                description: 'A description of the part, such as: plane 0 of npu-3 of node-7.'
                type: string
            required:
            - network
            - nodes
            type: object
          apiVersion:
            type: string
          kind:
            type: string
        required:
        - metadata
        - spec
        type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: supervisorreports.a5-operator.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: a5-operator.io
  scope: Cluster
  names:
    kind: SupervisorReport
    singular: supervisorreport
    plural: supervisorreports
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: The pods of one node that restart in place. It has the node's name, and that node's agent writes
          it.
        properties:
          metadata:
            type: object
          pods:
            items:
              description: What the supervisor of one pod has said.
              properties:
                uid:
                  description: The pod's UID.
                  maxLength: 64
                  type: string
                state:
                  enum:
                  - Absent
                  - Waiting
                  - Running
                  - Frozen
                  - Stopping
                  - Stopped
                  type: string
                  description: 'Absent: the container is not running. Waiting: this container has not taken part
                    in an attempt. Stopped: every

                    process of the attempt has ended.'
                attempt:
                  description: The last attempt that the supervisor has heard of, or -1.
                  maximum: 2147483647
                  minimum: -1
                  type: integer
                exitCode:
                  maximum: 255
                  minimum: 0
                  type: integer
                  description: It is present only if the command ended of its own accord.
                endedAtMillis:
                  maximum: 100000000000000
                  minimum: 0
                  type: integer
                  description: The Unix time of that, in milliseconds.
                terminating:
                  description: The container has been told to end.
                  type: boolean
                usesProgressFile:
                  description: A process has touched A5_PROGRESS_FILE in this attempt.
                  type: boolean
                progressFileStale:
                  description: No process has touched it within the hang timeout.
                  type: boolean
                idle:
                  description: There was no output, and no AI core was busy, within the hang timeout, and the time
                    to start up is over.
                  type: boolean
                stacks:
                  description: After a hang, one for each rank of the pod.
                  items:
                    description: Where one rank's main thread was when the gang hung. It rests on text that the
                      job wrote.
                    properties:
                      localRank:
                        maximum: 63
                        minimum: 0
                        type: integer
                        description: The rank's place in its pod. It is absent if the process did not say.
                      digest:
                        description: It is equal for equal stacks, and empty if the process printed none.
                        maxLength: 64
                        type: string
                      innermost:
                        description: The innermost frame.
                        maxLength: 200
                        type: string
                      own:
                        description: The innermost frame that is in no library.
                        maxLength: 200
                        type: string
                      inChild:
                        description: The same for a child process, such as a worker of a data loader.
                        maxLength: 200
                        type: string
                    type: object
                  maxItems: 64
                  type: array
              required:
              - uid
              - state
              type: object
            maxItems: 64
            type: array
          apiVersion:
            type: string
          kind:
            type: string
        required:
        - metadata
        type: object
