"""Real podman and Docker, with an image that is built in the guest. The tests are steps, and run in order."""

import pytest

import keeping
import steps
from harness import DEFAULT_RELEASE
from keeping import eventually, home, places, serve, settles
from services import OWN_CPUS, enact, pid_of, planned
from steps import HOUSEKEEPING, ISOLATED, failed, out, verify
from tuned_epyc import cpulist

# Debian 13 packs Docker's client by itself.
EXTRA_PACKAGES = ["podman", "crun", "docker.io", *(["docker-cli", "redis-server"] if DEFAULT_RELEASE == "13" else [])]
# The guest has no firewall tools and no AppArmor parser, and each module that loads is slow under emulation.
RUN = "run --rm --network none --security-opt apparmor=unconfined"
DOCKER = '{"storage-driver": "vfs", "bridge": "none", "iptables": false, "ip6tables": false}'
RUNTIMES = pytest.mark.parametrize("runtime", ["podman", "docker"])


@pytest.fixture(scope="module", autouse=True, params=["boot", "dynamic"])
def isolation(request, guest):
    guest.rollback("booted")
    guest.write("/etc/docker/daemon.json", DOCKER)
    guest.write(
        "/etc/containers/storage.conf", '[storage]\ndriver = "vfs"\nrunroot = "/run/c"\ngraphroot = "/var/lib/c"\n'
    )
    guest.run("systemctl disable --now docker.socket docker containerd; systemctl mask redis-server")
    keeping.boot(guest, request.param)
    return request.param


def start(guest, runtime, name, options=""):
    """Returns the pid of the container's program."""
    guest.run(f"{runtime} {RUN} -d --name {name} {options} local/program /program rx")
    return out(guest, f"{runtime} inspect -f '{{{{.State.Pid}}}}' {name}")


def test_the_runtimes_widen_no_service_and_cost_no_job_or_workload_its_cpus(guest, isolation):
    feed = serve(guest, "threads = hot:fifo50", "hot")
    expected = [("program", home(feed), 0), ("hot", str(feed["threads"]["hot"]), 50)]
    as_user = "--uid=trader" if isolation == "boot" else ""
    job = steps.start(guest, "job", "epyc-tune run -- sleep infinity", as_user)
    free = cpulist.to_text(cpulist.parse(ISOLATED) - cpulist.parse(feed["held"]))
    guest.run("sleep 15; systemctl start docker; tar -C /usr/local/bin -cf /tmp/image.tar program", timeout=300)
    for runtime in ("podman", "docker"):
        guest.run(f"{runtime} import /tmp/image.tar local/program")
        start(guest, runtime, "first", "--cpuset-cpus 1")
    later = steps.start(guest, "later", "sleep infinity")
    for pid, cpus in ((1, HOUSEKEEPING), (pid_of(guest, "tuned"), HOUSEKEEPING), (later, HOUSEKEEPING), (job, free)):
        eventually(lambda pid=pid: steps.affinity(guest, pid), cpus)
    settles(guest, expected)
    verify(guest, 0)
    guest.run("podman kill first; docker kill first; systemctl stop job later")
    if as_user:
        assert out(guest, f"runuser -u trader -- epyc-tune run -- {OWN_CPUS}") == free


@RUNTIMES
def test_another_container_stays_on_housekeeping_unless_it_names_cpus(guest, runtime):
    cpu = out(guest, "epyc-tune cpus free").split("-")[0]
    # With partitions, system.slice has only the housekeeping CPUs.
    parent = "--cgroup-parent machine.slice" if "slice" in planned(guest)["feed"] else ""
    for options, cpus in (("", HOUSEKEEPING), (f"--cpuset-cpus {cpu} {parent}", cpu)):
        pid = start(guest, runtime, "other", options)
        guest.run("sleep 3")
        settles(guest, [("program", cpus, 0), ("rx", cpus, 0)], pid)
        guest.run(f"{runtime} rm -f other" if runtime == "docker" else "podman rm -f -t 0 other")


@RUNTIMES
def test_a_named_container_is_placed_or_verify_gives_the_line(guest, runtime, isolation):
    command = f"/usr/bin/{runtime} {RUN} --name box {{}} local/program /program rx"
    # systemd may end the runtime's command before that has removed the container, whose name is then still in use.
    more = f"ExecStop=/usr/bin/{runtime} kill box\nExecStopPost=-/usr/bin/{runtime} rm -f box"
    feed = serve(guest, "threads = rx:fifo50", command=command.format(""), more=more)
    running = f"{runtime} inspect -f '{{{{.State.Pid}}}}' box 2>/dev/null | grep -x '[1-9][0-9]*'"
    steps.wait_for(guest, running)
    assert "Add `containers = " in verify(guest, 1)["workloads.reach"]["fix"]
    section, option = "threads = rx:fifo50\ncontainers = box", ""
    if isolation == "dynamic":
        guest.write("/etc/tuned/epyc-workloads.conf", f"[feed]\nunits = feed\n{section}\n")
        guest.run("epyc-tune apply", check=False)
        option = f"--cgroup-parent={feed['slice']}"
        assert option in verify(guest, 1)["workloads.reach"]["fix"]
        serve(guest, section, command=command.format(option), more=more)
        steps.wait_for(guest, running)
    else:
        enact(guest, f"[feed]\nunits = feed\n{section}\n")
    expected = [("program", home(feed), 0), ("rx", str(feed["threads"]["rx"]), 50)]
    settles(guest, expected, out(guest, running))
    assert failed(verify(guest, 0, "runuser -u trader --")) == set()
    guest.run("systemctl stop feed; systemctl reset-failed")
    settles(guest, expected, start(guest, runtime, "box", option))
    verify(guest, 0)
    guest.run(f"{runtime} kill box")


def test_pods_guests_batch_jobs_and_loans_keep_their_cpus(guest, isolation):
    """Each stands in a cgroup with the name that its manager gives it. test_kubelet.py has real pods."""
    enact(guest, "")
    kinds = {
        "cri-containerd-" + "a" * 64: "kubepods-besteffort.slice",
        "machine-qemu\\x2d1\\x2dweb": "machine.slice",
        "slurmstepd": "machine.slice",
    }
    expected = dict.fromkeys(kinds, "0-15")
    if isolation == "dynamic":
        guest.run("epyc-tune lend")
        kinds["night"], expected["night"] = "epyc_batch.slice", ISOLATED
    for number, (name, parent) in enumerate(kinds.items()):
        scope = f"systemd-run -q --scope --unit='{name}' --slice={parent} taskset -c 0-15 program t{number}"
        guest.run(f"{scope} >/dev/null 2>&1 & echo $! >/run/kind{number}")
    guest.run("sleep 15")
    found = {name: places(guest, out(guest, f"cat /run/kind{number}"))[0][1] for number, name in enumerate(kinds)}
    assert found == expected
