rule_files:
  - ../../contrib/prometheus/epyc.rules.yml
tests:
  - interval: 5m
    input_series:
      - {series: 'epyc_verify_check{instance="drifted", id="irq.affinity", status="failed"}', values: 1x6}
      - {series: 'epyc_verify_check{instance="blip", id="tasks.strays", status="failed"}', values: 1 stale}
      - {series: 'epyc_verify_check{instance="excused", id="irq.affinity", status="waived"}', values: 1x6}
      - {series: 'node_textfile_mtime_seconds{instance="stuck", file="/var/lib/x/epyc.prom"}', values: 0x6}
      - {series: 'node_textfile_mtime_seconds{instance="fresh", file="epyc.prom"}', values: 0+300x6}
      - {series: 'node_textfile_mtime_seconds{instance="other", file="apt.prom"}', values: 0x6}
      - {series: 'epyc_verify_exit_status{instance="waiting"}', values: 3x300}
      - {series: 'epyc_verify_exit_status{instance="rebooted"}', values: 3x10 0x290}
      - {series: 'epyc_jitter_interrupts_total{instance="a", cpu="8", workload="feed", source="CAL"}', values: 0+200x9}
      - {series: 'epyc_jitter_interrupts_total{instance="a", cpu="8", workload="feed", source="LOC"}', values: 0+200x9}
      - {series: 'epyc_jitter_interrupts_total{instance="a", cpu="9", workload="feed", source="LOC"}', values: 0+10x9}
      - {series: 'epyc_jitter_interrupts_total{instance="a", cpu="7", workload="", source="LOC"}', values: 0+9000x9}
      # One burst.
      - {series: 'epyc_jitter_interrupts_total{instance="b", cpu="8", workload="feed", source="CAL"}', values: 0x2 5000x6}
    alert_rule_test:
      - {eval_time: 25m, alertname: EpycWorkloadInterrupted, exp_alerts: []}
      - eval_time: 35m
        alertname: EpycWorkloadInterrupted
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cpu: "8", workload: feed}
            exp_annotations:
              summary: CPU 8 of feed on a is interrupted more than once a second. Run epyc-tune jitter --watch there.
      - {eval_time: 5m, alertname: EpycCheckFailed, exp_alerts: []}
      - eval_time: 15m
        alertname: EpycCheckFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: drifted, id: irq.affinity, status: failed}
            exp_annotations: {summary: drifted fails irq.affinity. Run epyc-verify there.}
      - eval_time: 25m
        alertname: EpycMetricsStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: stuck, file: /var/lib/x/epyc.prom}
            exp_annotations: {summary: stuck has not been verified for 20 minutes. See epyc-metrics.service.}
      - {eval_time: 23h, alertname: EpycRebootPending, exp_alerts: []}
      - eval_time: 24h10m
        alertname: EpycRebootPending
        exp_alerts:
          - exp_labels: {severity: info, instance: waiting}
            exp_annotations: {summary: waiting has needed a reboot for a day.}
