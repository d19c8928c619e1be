"""The NPU-hours that `a5ctl usage` reports, from the cluster's objects or from Prometheus' samples."""
