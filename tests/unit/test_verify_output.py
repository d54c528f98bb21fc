"""Verify's result as text, JSON and Prometheus metrics."""

import json
import os

import jsonschema
import pytest

from fake_host import busy_host
from machines import ROOT, epyc_tune
from tuned_epyc import VERSION
from tuned_epyc.bridge import hooks
from tuned_epyc.verify import output, run
from tuned_epyc.verify.check import FAILED, Check
from tuned_host import activate, install, load, reboot


@pytest.fixture
def results(tmp_path, monkeypatch):
    host = install(busy_host(tmp_path))
    monkeypatch.setattr(hooks, "Host", lambda: host)
    found = {"none": run.verify(host)}
    activate(host, "epyc-lowlatency")
    found["pending"] = run.verify(host)
    reboot(host)
    found["passed"] = run.verify(host)
    host.add_task(500, "\x1b[2Jevil")
    host.put("/proc/sys/vm/swappiness", "60")
    found["failed"] = run.verify(host, ["sysctl.vm.swappiness = ticket 7"])
    load(host, 'a"b\\c')
    found["odd"] = run.verify(host)._replace(checks=[Check('sysfs.a"b\\c\nd', FAILED, "", "", "fix")])
    return found


def test_json_follows_the_published_schema(results):
    with open(os.path.join(ROOT, "contrib/schemas/verify.schema.json"), encoding="utf-8") as stream:
        schema = json.load(stream)
    for result in results.values():
        jsonschema.validate(json.loads(json.dumps(output.to_json(result))), schema)
    assert [output.to_json(results[name])["exit_status"] for name in ("none", "pending", "passed", "failed")] == [
        1,
        3,
        0,
        1,
    ]


def test_the_metrics_show_a_waived_check(results):
    assert 'epyc_verify_check{id="sysctl.vm.swappiness",status="waived"} 1' in output.to_prometheus(results["failed"])


def test_a_healthy_host_fits_one_screen_and_verbose_shows_every_check(results):
    assert len(output.to_text(results["passed"], False, False).splitlines()) <= 24
    verbose = output.to_text(results["passed"], True, False)
    assert all(f" {check.id}\n" in verbose for check in results["passed"].checks)


def test_a_failure_shows_its_fix_and_a_waiver_its_reason(results):
    text = output.to_text(results["failed"], False, False)
    assert "sysctl.vm.swappiness (failed): ticket 7" in text
    assert "fix:      Confine the task with `taskset -apc 0-7 PID`" in text
    assert "\x1b" not in text


def test_the_command_tells_its_version():
    done = epyc_tune("verify", "--version")
    assert (done.returncode, done.stdout) == (0, f"epyc-verify {VERSION}\n")


def test_an_unknown_option_shows_the_options_of_the_command():
    done = epyc_tune("verify", "--json")
    assert (done.returncode, "--format {text,json,prometheus}" in done.stderr) == (2, True)
    assert done.stderr.endswith("unrecognized arguments: --json\n")
    assert epyc_tune("--json").returncode == 2


def test_half_an_id_is_answered_with_where_to_find_ids():
    done = epyc_tune("verify", "--waive", "smt")
    assert (done.returncode, "`epyc-verify -v`" in done.stderr, "UTF-8" in done.stderr) == (2, True, False)
