"""Verify's result as text, JSON and Prometheus metrics."""

import json
import os
import re

import jsonschema
import pytest

from fake_host import busy_host
from machines import ROOT, epyc_tune
from tuned_epyc import VERSION
from tuned_epyc.bridge import hooks
from tuned_epyc.cli import verify
from tuned_epyc.cli.main import main
from tuned_epyc.verify import output, run
from tuned_epyc.verify.check import FAILED, Check
from tuned_host import activate, boot, install, load, reboot


@pytest.fixture
def results(tmp_path, monkeypatch):
    host = install(busy_host(tmp_path))
    monkeypatch.setattr(hooks, "Host", lambda: host)
    found = {"none": run.verify(host)}
    activate(host, "epyc-lowlatency")
    found["pending"] = run.verify(host)
    found["pending, strict"] = run.verify(host, ["firmware.smt", "firmware.boost"], is_strict=True)
    reboot(host)
    found["strict"] = run.verify(host, ["firmware.boost"], is_strict=True)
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


def test_the_summary_leads_with_what_passed(results):
    for name, start in (("passed", r"Verified: \d+ passed, 3 advice"), ("failed", r"FAILED: \d+ passed, 1 failed, ")):
        assert re.match(start, output.to_text(results[name], False, False).splitlines()[-1])


def test_strict_fails_advice_that_is_not_waived_and_every_format_says_why(results):
    result = results["strict"]
    data, text, metrics = output.to_json(result), output.to_text(result, False, False), output.to_prometheus(result)
    assert (data["strict"], data["result"], data["exit_status"]) == (True, "failed", 1)
    assert [(c["id"], c["by_strict"]) for c in data["checks"] if c["status"] == "failed"] == [("firmware.smt", True)]
    assert [data["counts"][status] for status in ("failed", "advice", "waived")] == [1, 1, 1]
    assert "firmware.smt (advice, which --strict fails)\n    expected: SMT off\n    actual:   SMT is on" in text
    assert "1 failed (1 only through --strict)" in text
    assert 'epyc_verify_check{id="firmware.smt",status="failed"} 1' in metrics
    assert metrics.endswith('gauge\nepyc_verify_failed_by_strict{id="firmware.smt"} 1')


def test_a_pending_reboot_stays_3_under_strict(results):
    assert results["pending, strict"].exit_status == 3


def test_the_checklist_and_counters_since_boot_stay_advice(tmp_path, monkeypatch):
    host = boot(tmp_path, monkeypatch, "epyc-hpc")
    host.put("/proc/vmstat", "numa_miss 5")
    advice = {check.id for check in run.verify(host, is_strict=True).checks if check.status == "advice"}
    assert advice == {"firmware.checklist", "memory.pressure"}


def test_the_command_is_strict_on_request_and_an_unused_waiver_can_be_waived(tmp_path, monkeypatch):
    host = boot(tmp_path, monkeypatch)
    monkeypatch.setattr(verify, "Host", lambda: host)
    words = ["verify", "--waive=firmware.smt", "--waive=firmware.boost", "--waive=services.ppd"]
    assert [main(words + more) for more in ([], ["--strict"], ["--strict", "--waive=waivers.unused"])] == [0, 1, 0]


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
