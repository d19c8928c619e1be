groups:
  - name: a5-operator
    rules:
      - alert: A5OperatorHasNoLeader
        expr: absent(a5_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of a5-operator leads, so no job is started or repaired. Run a5ctl doctor.
      - alert: A5CertificateExpiring
        expr: min(a5_operator_certificate_expiry_timestamp_seconds) - time() < 12 * 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The webhook's certificate has not been renewed. See the operator's log.
      - alert: A5ReconcileFailing
        expr: sum(rate(a5_reconcile_seconds_count{result="failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing on a job. See its log.
      - alert: A5JobsBlocked
        expr: max by (reason) (a5_jobs{phase="Blocked"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs are blocked by {{ $labels.reason }}. Run kubectl get ranktables -A.
      - alert: A5RepairsPaused
        expr: max(a5_jobs_degraded{reason="RepairPaused"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: So many nodes failed together that no job is moved. Run a5ctl topology.
      - alert: A5NetworkFault
        expr: max(a5_network_faults) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Probes have found a network fault. Run kubectl get networkfaults.
      # A5AgentDown cannot fire for an agent whose pod is gone, since its scrape target goes too.
      - alert: A5NodesWithoutAgent
        expr: max by (reason) (a5_agents_down{reason!="AgentPaused"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nodes take no new job because of {{ $labels.reason }}. Run a5ctl doctor.
  - name: a5-operator-agent
    rules:
      - alert: A5AgentDown
        expr: max by (node) (up{job="a5-operator-agent"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} cannot be scraped. See its log.
      # A node that has never had NPUs needs no driver.
      - alert: A5NodeNotServing
        expr: >-
          max by (node) (a5_agent_serving) == 0 unless on (node)
          (a5_agent_serving{reason="NoDriver"} unless on (node) a5_npu_fault)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} offers no NPUs. Run kubectl describe npunode {{ $labels.node }}.
      # A node that does not serve has one alert, and not one for each NPU.
      - alert: A5NPUUnhealthy
        expr: >-
          min by (node, id) (npu_chip_info_health_status{job="a5-operator-agent"}) == 0
          unless on (node, id) a5_npu_fault{code="Quarantined"}
          unless on (node) a5_agent_serving == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: npu-{{ $labels.id }} of {{ $labels.node }} is unhealthy. Run a5ctl npu list --faulty.
      - alert: A5NPUMemoryErrors
        expr: >-
          max by (node, id) (delta(npu_chip_info_hbm_ecc_total_double_bit_error_cnt{job="a5-operator-agent"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: npu-{{ $labels.id }} of {{ $labels.node }} has had an uncorrectable memory error.
      - alert: A5ContainersHeld
        expr: sum by (node) (rate(a5_agent_hold_seconds_count{result="held"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Containers on {{ $labels.node }} keep waiting for a table. Run kubectl get ranktables -A.
  - name: a5-operator-usage
    rules:
      - record: namespace_activity:a5_job_npu_seconds:rate5m
        expr: sum by (namespace, activity) (rate(a5_job_npu_seconds_total[5m]))
      - record: namespace:a5_npus_held:sum
        expr: sum by (namespace) (a5_pod_npus{state="holding"})
      - record: namespace:a5_npus_busy:sum
        expr: sum by (namespace) (a5_pod_npus{state="holding"} * ignoring (state) a5_pod_npu_utilization_ratio)
      # An NPU that is not measured does not count as idle.
      - record: namespace_job_name:a5_npus_idle:sum
        expr: >-
          sum by (namespace, job_name)
          (a5_pod_npus{state="holding"} and on (uid) max_over_time(a5_pod_npu_utilization_ratio[5m]) < 0.05)
      - alert: A5NPUsHeldIdle
        expr: namespace_job_name:a5_npus_idle:sum > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job_name }} in {{ $labels.namespace }} has held idle NPUs for 30 minutes, and may hang.
            Run a5ctl usage -n {{ $labels.namespace }} --since 1h.
      # The window keeps the alert up through a change of leader, and after the job has ended.
      - alert: A5JobHung
        expr: time() - max by (namespace, job_name) (max_over_time(a5_ranktable_last_hang_timestamp_seconds[15m])) < 15 * 60
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job_name }} in {{ $labels.namespace }} made no progress for its hang-timeout.
            Run a5ctl diagnose -n {{ $labels.namespace }} --job {{ $labels.job_name }}.
