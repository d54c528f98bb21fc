groups:
  - name: tuned-profiles-epyc
    rules:
      - alert: EpycCheckFailed
        expr: epyc_verify_check{status="failed"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} fails {{ $labels.id }}. Run epyc-verify there."
      - alert: EpycRebootPending
        expr: epyc_verify_exit_status == 3
        for: 1d
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has needed a reboot for a day."
      - alert: EpycMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~"(.*/)?epyc\\.prom"} > 1200
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has not been verified for 20 minutes. See epyc-metrics.service."
      - alert: EpycWorkloadInterrupted
        expr: sum without (source) (rate(epyc_jitter_interrupts_total{workload!=""}[15m])) > 1
        # This is longer than the rate's window, so that one burst does not fire the alert.
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "CPU {{ $labels.cpu }} of {{ $labels.workload }} on {{ $labels.instance }} is interrupted more than once a second. Run epyc-tune jitter --watch there."
