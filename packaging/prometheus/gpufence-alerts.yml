# Alert rules for the metrics of `gpufence monitor`. Copy this file, and name the copy under `rule_files` in
# prometheus.yml.
groups:
  - name: gpufence
    rules:
      # A unit whose load is unknown has no series, and so is never called idle. Neither is one whose figures are old.
      - alert: GpuHeldIdle
        expr: >
          gpufence_unit_busy_ratio{hpc_job!=""} < 0.02
          and on (instance) time() - gpufence_sample_timestamp_seconds < 300
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.hpc_job }} of {{ $labels.user }} holds {{ $labels.unit }} ({{ $labels.type }})
            on {{ $labels.instance }}, and leaves it idle
          description: Run `gpufence usage {{ $labels.hpc_job }}` on that node to see what the job has used.

      - alert: GpuUnhealthy
        expr: gpufence_gpu_healthy == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.instance }} is unhealthy"
          description: Run `gpufence events` on that node to see the fault, and the jobs that it has hit.

      - alert: GpuMonitorStalled
        expr: time() - gpufence_sample_timestamp_seconds >= 300
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The GPU figures of {{ $labels.instance }} are over 5 minutes old
          description: Run `journalctl --unit gpufence-monitor --unit gpufence-lsf` on that node to see why.
