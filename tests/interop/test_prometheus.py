"""Our metrics and alert rules, through Prometheus's own promtool."""

import subprocess

from machines import ROOT
from test_jitter_watch import Ticking, busy_in_the_third_second
from test_verify_output import results  # noqa: F401
from tuned_epyc.jitter import metrics
from tuned_epyc.verify import output

PROMTOOL = f"{ROOT}/build/prometheus/usr/bin/promtool"  # Unpacked by `make setup-interop`.


def check_metrics(text):
    subprocess.run([PROMTOOL, "check", "metrics"], input=(text + "\n").encode(), check=True)


def test_promtool_accepts_the_metrics_of_verify(results):  # noqa: F811
    for result in results.values():
        check_metrics(output.to_prometheus(result))


def test_promtool_accepts_the_metrics_of_a_watch(tmp_path, monkeypatch):
    host = Ticking(tmp_path, monkeypatch, busy_in_the_third_second)
    check_metrics(metrics.report(host, host.watch(4)))


def test_the_alerts_fire_when_they_should():
    subprocess.run([PROMTOOL, "test", "rules", f"{ROOT}/tests/interop/epyc.rules.test.yml"], check=True)
