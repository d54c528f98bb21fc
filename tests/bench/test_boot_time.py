"""What epyc-lowlatency adds to the guest's boot, beside cpu-partitioning."""

import statistics

import harness
import steps

UNTUNED, STOCK, OURS = "untuned", "cpu-partitioning", "epyc-lowlatency"
# Apart, because cpu-partitioning trims nothing.
TRIMMING = f"{OURS} with a service to trim"
NOT_TRIMMING = f"{STOCK} with that service"
PROFILES = {UNTUNED: None, STOCK: STOCK, OURS: OURS, NOT_TRIMMING: STOCK, TRIMMING: OURS}
# Each against cpu-partitioning on a host with the same packages.
RIVALS = {OURS: STOCK, TRIMMING: NOT_TRIMMING}
RUNS = 5
TUNED_LOG = "/var/log/tuned/tuned.log"
APPLIED = "static tuning from profile"
# The harness's login would compete with whichever step comes last, and that can be a run for a late NIC.
LOGIN_LAST = "[Unit]\nAfter=tuned.service epyc-tune.service\n[Service]\nExecStartPre=/bin/sleep 7\n"


def checkpoint(configuration):
    return configuration.replace(" ", "-")


def prepare(guest, configuration):
    guest.rollback("booted")
    profile = PROFILES[configuration]
    if configuration not in (TRIMMING, NOT_TRIMMING):
        # The image has it only to give the tests something to trim.
        guest.run("dpkg --purge avahi-daemon", timeout=300)
    if profile == OURS:
        guest.install_ours()
    guest.run(f"tuned-adm profile {profile}" if profile else "tuned-adm off", timeout=300)
    steps.settle(guest)
    guest.run(f": >{TUNED_LOG}")
    guest.write("/etc/systemd/system/ssh.service.d/last.conf", LOGIN_LAST)
    guest.checkpoint(checkpoint(configuration))


def started(guest, unit):
    return int(steps.out(guest, f"systemctl show --value -p ActiveEnterTimestampMonotonic {unit}")) / 1e6


def tuned_done(guest):
    """TuneD can count as started before it has applied the profile, so only its log tells."""
    steps.wait_for(guest, f"grep -q '{APPLIED}' {TUNED_LOG}")
    logged = f"date +%s.%N -d \"$(grep '{APPLIED}' {TUNED_LOG} | tail -1 | cut -c1-23)\""
    then, now, uptime = steps.out(guest, f"{logged}; date +%s.%N; cut -d' ' -f1 /proc/uptime").split()
    return float(then) - float(now) + float(uptime)


def boot(guest, configuration):
    """Seconds from the kernel's start until TuneD, the last service, has started, and until all tuning is in force."""
    guest.rollback(checkpoint(configuration))
    guest.reboot()
    ends = {"started": started(guest, "tuned")}
    if configuration != UNTUNED:
        ends["applied"] = tuned_done(guest)
        assert "nohz_full" in " ".join(steps.running_arguments(guest))
    if PROFILES[configuration] == OURS:
        steps.settle(guest)
        ends["unit"] = started(guest, "epyc-tune")
        steps.verify(guest, 0)
        assert ("avahi" in steps.out(guest, "ls /run/systemd/system")) == (configuration == TRIMMING)
    print(configuration, {name: round(end, 1) for name, end in ends.items()}, flush=True)
    return ends["started"], max(ends.values())


def show(end, times):
    base = statistics.median(times[UNTUNED])
    for name, runs in times.items():
        print(f"{end}, {name}: {statistics.median(runs) / base:.2f} ({runs[0] / base:.2f} to {runs[-1] / base:.2f})")


def test_the_boot_is_no_slower_than_under_cpu_partitioning():
    configurations = list(PROFILES)
    with harness.boot() as guest:
        for configuration in configurations:
            prepare(guest, configuration)
        # In turns, so that a slow spell of the host falls on all of them.
        rounds = [{name: boot(guest, name) for name in configurations} for _ in range(RUNS)]
    up, tuned = ({name: sorted(each[name][end] for each in rounds) for name in configurations} for end in (0, 1))
    show("TuneD has started", up)
    show("all tuning is in force", tuned)
    assert [ours for ours, rival in RIVALS.items() if statistics.median(tuned[ours]) > max(tuned[rival])] == []
