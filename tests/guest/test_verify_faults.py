"""Verify misses no fault, raises no false alarm, and changes nothing."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

import steps
from faults import FAULTS, HEALTHY
from steps import out, verify

ROOT = Path(__file__).resolve().parents[2]
LOAD = """
while :; do
    for i in 1 2 3 4; do sh -c 'sleep 0.1' & done; wait
    dd if=/dev/zero of=/var/tmp/load bs=64k count=8 conv=fsync status=none
    systemd-run -q --collect sleep 0.3
done
"""


@pytest.fixture(scope="module")
def tuned(guest):
    guest.install_ours()
    steps.configure_lowlatency(guest, HEALTHY)
    steps.activate(guest, "epyc-lowlatency")
    guest.reboot()
    verify(guest, 0)
    return guest


def interrupts_on(guest, cpu):
    rows = [line.split() for line in out(guest, "cat /proc/interrupts").splitlines()[1:]]
    return {row[0]: int(row[cpu + 1]) for row in rows if len(row) > 16 and row[0] != "MCP:"}


def test_verify_adds_no_interrupt_to_a_spinning_cpu(tuned):
    tuned.run("systemd-run -q --unit=spin taskset -c 5 sh -c 'while :; do :; done' && sleep 8")
    added = []
    for _ in range(7):
        before = interrupts_on(tuned, 5)
        verify(tuned, 0)
        added.append(
            {name: count - before[name] for name, count in interrupts_on(tuned, 5).items() if count != before[name]}
        )
    tuned.run("systemctl stop spin")
    print(added)
    # Soon after a boot the kernel causes a few interrupts itself. An interrupt from verify would show in every run.
    assert added.count({}) >= 5, added


def test_verify_writes_nothing(tuned):
    tuned.install_packages(["strace"])
    calls = "%file,sched_setaffinity,sched_setscheduler,sched_setattr"
    tuned.run(f"strace -f -qq -o /root/trace -e trace={calls} epyc-verify", timeout=600)
    trace = out(tuned, "cat /root/trace").splitlines()
    assert any("/run/tuned-epyc/plan.json" in line for line in trace)
    changes = r"O_WRONLY|O_RDWR|O_CREAT|\b(sched_set|mkdir|rename|unlink|symlink|link|chmod|fchmod|truncate)\w*\("
    assert [line for line in trace if re.search(changes, line) and "/dev/null" not in line] == []


def test_without_root_it_says_what_it_could_not_check(tuned):
    tuned.run("chmod go-r /boot/grub/grub.cfg")
    checks = verify(tuned, 0, "runuser -u nobody --")
    assert (checks["boot.entry"]["status"], checks["irq.affinity"]["status"]) == ("unavailable", "passed")
    assert "root" in checks["boot.entry"]["actual"]


def test_the_output_fits_a_screen_and_the_schema(tuned):
    assert len(out(tuned, "epyc-verify").splitlines()) <= 24
    schema = json.loads(out(tuned, "cat /usr/share/tuned-profiles-epyc/schemas/verify.schema.json"))
    jsonschema.validate(json.loads(out(tuned, "epyc-verify --format json")), schema)


def test_the_metrics_timer_is_off_and_its_service_writes_from_housekeeping(tuned):
    assert out(tuned, "systemctl is-enabled epyc-metrics.timer || :") == "disabled"
    tuned.run("systemctl start --no-block epyc-metrics && until pgrep -f 'forma[t] prometheus' >/run/pid; do :; done")
    assert steps.affinity(tuned, "$(head -1 /run/pid)") == steps.HOUSEKEEPING
    steps.wait_for_jobs(tuned)
    assert "\nepyc_verify_exit_status 0\n" in out(tuned, "cat /var/lib/prometheus/node-exporter/epyc.prom")


def test_a_report_plans_the_same_machine_and_does_not_name_it(tuned):
    tuned.run("hostname secret-host && epyc-tune report /root/report.tar.gz")
    content = out(tuned, "tar -xOf /root/report.tar.gz")
    for private in ["secret-host", *out(tuned, "cat /sys/class/net/e*/address /etc/machine-id").split()]:
        assert private not in content
    member = "tar -xOf /root/report.tar.gz epyc-report/"
    assert "Local timer interrupts" in out(tuned, member + "interrupts.txt")
    assert json.loads(out(tuned, member + "status.json"))["isolated"] == steps.ISOLATED
    assert "Match IRQs, kernel threads and services" in out(tuned, member + "epyc-tune.log")
    assert any("workloads.json" in line for line in json.loads(out(tuned, member + "report.json"))["problems"])
    plans = [
        json.loads(out(tuned, f"epyc-tune plan --format json {o}")) for o in ("", "--topology /root/report.tar.gz")
    ]
    assert [(plan["isolated"], plan["boot_args"], plan["hugepages"]) for plan in plans[1:]] == [
        (steps.ISOLATED, plans[0]["boot_args"], plans[0]["hugepages"])
    ]


def test_fifty_runs_under_load_raise_no_false_alarm(tuned):
    tuned.write("/root/load", LOAD)
    tuned.run("systemd-run -q --unit=load sh /root/load")
    # The network traffic is a stream over ssh, which lasts as long as verify runs.
    stream = "while head -c 20000 /dev/zero; do sleep 0.1; done >&2 &"
    for _ in range(50):
        done = tuned.run(f"{stream} epyc-verify; status=$?; kill $!; exit $status", check=False)
        assert done.returncode == 0, done.stdout
        assert len(done.stderr) > 20000
    tuned.run("systemctl is-active load && systemctl stop load")


@pytest.mark.parametrize("fault", FAULTS, ids=[fault.name for fault in FAULTS])
def test_each_fault_is_named_and_its_repair_is_seen(tuned, fault):
    tuned.run(f"systemctl stop irqbalance && {fault.inject}")  # irqbalance could mend an IRQ before verify looks.
    try:
        assert verify(tuned, 1)[fault.check]["status"] == "failed"
    finally:
        tuned.run(fault.repair)
    verify(tuned, 0)


def test_a_boot_without_the_arguments_is_a_fault_and_not_pending(tuned):
    tuned.run("sed -i 's/set tuned_params=.*/set tuned_params=\"\"/' /boot/grub/grub.cfg")
    tuned.reboot()
    assert steps.failed(verify(tuned, 1)) >= {"boot.cmdline", "kernel.nohz_full", "kernel.rcu_nocbs", "kernel.domains"}
    tuned.reboot()
    verify(tuned, 0)


def stock_complaints(guest):
    log = out(guest, ": >/var/log/tuned/tuned.log; tuned-adm verify >/dev/null; cat /var/log/tuned/tuned.log")
    return {line.partition("ERROR")[2] for line in log.splitlines() if "ERROR" in line}


def test_the_docs_say_what_stock_tuned_logs_for_each_fault(tuned):
    tuned.write("/etc/tuned/cpu-partitioning-variables.conf", f"isolated_cores={steps.ISOLATED}\n")
    steps.activate(tuned, "cpu-partitioning")
    tuned.reboot()
    tuned.run("systemctl stop irqbalance")
    seen, rows = stock_complaints(tuned), []
    for fault in FAULTS:
        answer = "-"
        if fault.in_stock:
            tuned.run(fault.inject)
            complaints = stock_complaints(tuned)
            answer = "yes" if any(re.search(fault.stock_words, line) for line in complaints - seen) else "no"
            seen |= complaints
            tuned.run(fault.repair.replace("epyc-tune apply", "true"))
        rows.append(f"| {fault.name} | `{fault.check}` | {answer} |")
    assert [row for row in rows if row not in (ROOT / "docs/verify.md").read_text()] == []
