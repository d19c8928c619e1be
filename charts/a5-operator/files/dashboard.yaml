# The chart hands this to Grafana as JSON.
uid: a5-operator
title: A5 NPUs and jobs
tags: [a5-operator]
schemaVersion: 39
refresh: 1m
time: {from: now-6h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - name: node
      type: query
      datasource: &source {type: prometheus, uid: $datasource}
      query: label_values(machine_npu_nums{job="a5-operator-agent"}, node)
      refresh: 2
      multi: true
      includeAll: true
      allValue: .*
    - name: namespace
      type: query
      datasource: *source
      query: label_values(npu_chip_info_name{job="a5-operator-agent"}, namespace)
      refresh: 2
      multi: true
      includeAll: true
      allValue: .*
panels:
  - id: 1
    title: NPUs
    type: stat
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 4, h: 4}
    fieldConfig: {defaults: {unit: none, color: {mode: fixed, fixedColor: text}}}
    targets:
      - refId: A
        expr: sum(machine_npu_nums{job="a5-operator-agent", node=~"$node"})
  - id: 2
    title: Held by pods
    type: stat
    datasource: *source
    gridPos: {x: 4, "y": 0, w: 4, h: 4}
    fieldConfig: {defaults: {unit: none, color: {mode: fixed, fixedColor: text}}}
    targets:
      - refId: A
        expr: >-
          count(npu_chip_info_name{job="a5-operator-agent", node=~"$node", namespace=~"$namespace", pod_name!=""}) or vector(0)
  - id: 3
    title: Unhealthy
    type: stat
    datasource: *source
    gridPos: {x: 8, "y": 0, w: 4, h: 4}
    fieldConfig: {defaults: {unit: none, color: {mode: fixed, fixedColor: text}}}
    targets:
      - refId: A
        expr: sum(machine_unhealthy_npu_nums{job="a5-operator-agent", node=~"$node"})
  - id: 4
    title: Jobs ready
    type: stat
    datasource: *source
    gridPos: {x: 12, "y": 0, w: 4, h: 4}
    fieldConfig: {defaults: {unit: none, color: {mode: fixed, fixedColor: text}}}
    targets:
      - refId: A
        expr: sum(a5_jobs{phase="Ready"}) or vector(0)
  - id: 5
    title: Jobs in the queue
    type: stat
    datasource: *source
    gridPos: {x: 16, "y": 0, w: 4, h: 4}
    fieldConfig: {defaults: {unit: none, color: {mode: fixed, fixedColor: text}}}
    targets:
      - refId: A
        expr: sum(a5_jobs{reason="WaitingForCapacity"}) or vector(0)
  - id: 6
    title: Leaders
    type: stat
    datasource: *source
    gridPos: {x: 20, "y": 0, w: 4, h: 4}
    fieldConfig: {defaults: {unit: none, color: {mode: fixed, fixedColor: text}}}
    targets:
      - refId: A
        expr: sum(a5_operator_leader) or vector(0)
  - id: 7
    title: AI core use, the 20 busiest pods
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 4, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percent}}
    targets:
      - refId: A
        expr: >-
          topk(20, avg by (namespace, pod_name)
          (container_npu_utilization{job="a5-operator-agent", node=~"$node", namespace=~"$namespace"}))
        legendFormat: "{{namespace}}/{{pod_name}}"
  - id: 8
    title: NPU memory, the 20 largest pods
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 4, w: 12, h: 8}
    fieldConfig: {defaults: {unit: mbytes}}
    targets:
      - refId: A
        expr: >-
          topk(20, sum by (namespace, pod_name)
          (container_npu_used_memory{job="a5-operator-agent", node=~"$node", namespace=~"$namespace"}))
        legendFormat: "{{namespace}}/{{pod_name}}"
  - id: 9
    title: The 10 hottest NPUs
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 12, w: 8, h: 8}
    fieldConfig: {defaults: {unit: celsius}}
    targets:
      - refId: A
        expr: >-
          topk(10, max by (node, id)
          (npu_chip_info_temperature{job="a5-operator-agent", node=~"$node", namespace=~"$namespace"}))
        legendFormat: "{{node}} npu-{{id}}"
  - id: 10
    title: NPU power
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 12, w: 8, h: 8}
    fieldConfig: {defaults: {unit: watt}}
    targets:
      - refId: A
        expr: sum(npu_chip_info_power{job="a5-operator-agent", node=~"$node", namespace=~"$namespace"})
        legendFormat: "in all"
  - id: 11
    title: Faults by code
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 12, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum by (code) (a5_npu_fault{job="a5-operator-agent", node=~"$node"})
        legendFormat: "{{code}}"
  - id: 12
    title: Unfinished jobs
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 20, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum by (reason) (a5_jobs{phase!="Finished"})
        legendFormat: "{{reason}}"
  - id: 13
    title: Job times, 95th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 20, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_job_line_seconds_bucket[15m])))
        legendFormat: "in the queue"
      - refId: B
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_job_start_seconds_bucket[15m])))
        legendFormat: "first pod to Ready"
      - refId: C
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_job_repair_seconds_bucket[15m])))
        legendFormat: "repair"
      - refId: D
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_agent_hold_seconds_bucket[15m])))
        legendFormat: "one hold"
  - id: 14
    title: Setbacks in the last hour
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 20, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum(increase(a5_job_repairs_total[1h]))
        legendFormat: "repairs"
      - refId: B
        expr: sum(increase(a5_job_replans_total[1h]))
        legendFormat: "plans given up"
      - refId: C
        expr: sum(increase(a5_agent_allocate_failures_total[1h]))
        legendFormat: "failed Allocates"
  - id: 15
    title: Our own work, 95th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 28, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_queue_wait_seconds_bucket[15m])))
        legendFormat: "queue"
      - refId: B
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_plan_seconds_bucket[15m])))
        legendFormat: "plan"
      - refId: C
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_table_build_seconds_bucket[15m])))
        legendFormat: "build"
      - refId: D
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_webhook_seconds_bucket[15m])))
        legendFormat: "webhook"
      - refId: E
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_agent_allocate_seconds_bucket[15m])))
        legendFormat: "Allocate"
      - refId: F
        expr: histogram_quantile(0.95, sum by (le) (rate(a5_agent_table_fetch_seconds_bucket[15m])))
        legendFormat: "fetch"
  - id: 16
    title: Backlog
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 28, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum(a5_queue_depth)
        legendFormat: "queued jobs"
      - refId: B
        expr: sum(a5_agent_held_containers{job="a5-operator-agent", node=~"$node"})
        legendFormat: "held containers"
  # These repeat the recording rules' expressions, so that the dashboard works without the rules.
  - id: 17
    title: NPUs held, by namespace
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 36, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: >-
          sum by (namespace) (a5_pod_npus{state="holding", node=~"$node", namespace=~"$namespace"})
        legendFormat: "{{namespace}}"
  - id: 18
    title: Busy share of the held NPUs, by namespace
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 36, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - refId: A
        expr: >-
          sum by (namespace)
          (a5_pod_npus{state="holding", node=~"$node", namespace=~"$namespace"} * ignoring (state) a5_pod_npu_utilization_ratio)
          / sum by (namespace)
          (a5_pod_npus{state="holding", node=~"$node", namespace=~"$namespace"} and on (uid) a5_pod_npu_utilization_ratio)
        legendFormat: "{{namespace}}"
  - id: 19
    title: NPUs of jobs that are queued, starting, running or recovering
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 44, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: >-
          sum by (activity) (rate(a5_job_npu_seconds_total{namespace=~"$namespace"}[5m]))
        legendFormat: "{{activity}}"
  - id: 20
    title: Idle NPUs, the 20 jobs that hold most
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 44, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: >-
          topk(20, sum by (namespace, job_name)
          (a5_pod_npus{state="holding", node=~"$node", namespace=~"$namespace"}
          and on (uid) max_over_time(a5_pod_npu_utilization_ratio[5m]) < 0.05))
        legendFormat: "{{namespace}}/{{job_name}}"
