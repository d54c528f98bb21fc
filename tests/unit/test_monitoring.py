"""The metrics file and Slurm's health check."""

import configparser
import json
import os
import runpy
import subprocess

import pytest

from machines import ROOT, epyc_tune

CHECKS = [
    {"id": "irq.affinity", "status": "failed", "waiver": None},
    {"id": "sysctl.vm.swappiness", "status": "failed", "waiver": "ours"},
    {"id": "cpu.idle", "status": "passed", "waiver": None},
]


def test_a_run_that_hangs_is_ended_before_the_next_is_due():
    units = configparser.ConfigParser(interpolation=None, strict=False)
    units.read(os.path.join(ROOT, "systemd", f"epyc-metrics.{kind}") for kind in ("service", "timer"))
    limit, period = units["Service"]["TimeoutStartSec"], units["Timer"]["OnUnitActiveSec"]
    assert int(limit.removesuffix("min")) < int(period.removesuffix("min"))


def test_output_does_not_replace_a_link(tmp_path):
    (tmp_path / "link").symlink_to("target")
    done = epyc_tune("verify", "--output", tmp_path / "link")
    assert (done.returncode, "not a plain file" in done.stderr, (tmp_path / "link").is_symlink()) == (2, True, True)


@pytest.mark.parametrize(
    ("status", "node", "reason"),
    [(0, "", None), (3, "", None), (1, "", "irq.affinity"), (2, "", "cannot inspect"), (1, "Reason=bad DIMM", None)],
)
def test_the_health_check_drains_a_node_that_drifted(tmp_path, status, node, reason):
    verdict = json.dumps({"checks": CHECKS}) if status != 2 else ""
    programs = {
        "epyc-verify": f"printf %s '{verdict}'; exit {status}",
        "scontrol": f"if [ $1 = show ]; then echo '{node}'; else printf '%s\\n' \"$@\"; fi",
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": str(tmp_path), "SLURMD_NODENAME": "n7"}
    told = subprocess.check_output([os.path.join(ROOT, "contrib/slurm/health-check")], env=environment).decode()
    expected = ["update", "NodeName=n7", "State=DRAIN", f"Reason=epyc-verify: {reason}"] if reason else []
    assert told.splitlines() == expected


@pytest.mark.parametrize(("script", "drains"), [("health-check", False), ("health-check-strict", True)])
def test_advice_drains_a_node_only_if_that_is_asked_for(tmp_path, script, drains):
    verify = f"[ \"$3\" = --strict ] || exit 0; printf %s '{json.dumps({'checks': CHECKS})}'; exit 1"
    for name, body in {"epyc-verify": verify, "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "nhc").symlink_to(os.path.join(ROOT, "contrib/slurm", script))
    told = subprocess.check_output([tmp_path / "nhc"], env={"PATH": str(tmp_path)}, timeout=20)
    assert (b"State=DRAIN Reason=epyc-verify: irq.affinity" in told) == drains


def test_the_health_check_drains_a_node_whose_verify_hangs_before_slurm_kills_it(tmp_path, monkeypatch, capfd):
    for name, body in {"epyc-verify": "exec /bin/sleep 90", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    main = runpy.run_path(os.path.join(ROOT, "contrib/slurm/health-check"))["main"]
    assert main.__globals__["SECONDS"] <= 50
    main.__globals__["SECONDS"] = 1
    main()
    assert "State=DRAIN Reason=epyc-verify: no answer in 1 s" in capfd.readouterr().out


@pytest.mark.parametrize(("verdict", "status"), [(0, 0), (1, 2)])
def test_the_health_check_always_says_that_it_cannot_find_scontrol(tmp_path, verdict, status):
    (tmp_path / "epyc-verify").write_text(f"#!/bin/sh\nexit {verdict}\n")
    (tmp_path / "epyc-verify").chmod(0o755)
    check = os.path.join(ROOT, "contrib/slurm/health-check")
    done = subprocess.run([check], env={"PATH": str(tmp_path)}, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, b"Link it into /usr/local/bin" in done.stderr) == (status, True)
