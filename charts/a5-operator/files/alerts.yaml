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
