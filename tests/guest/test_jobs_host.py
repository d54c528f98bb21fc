"""Three real MPIs, OpenMP and Slurm on the emulated EPYC. The tests are steps, and run in order."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import steps
from gpu_cases import MI50, capture
from steps import activate, out
from tuned_epyc import cpulist

EXTRA_PACKAGES = ("libgomp1", "mpich", "munge", "openmpi-bin", "slurm-client", "slurmctld", "slurmd")

CCXS = ["0-3", "4-7", "8-11", "12-15"]
EPILOG = "/usr/share/tuned-profiles-epyc/slurm/epilog"
MPI = "export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1; "
INTEL_FOLDER = Path(__file__).parents[2] / "build/intel-mpi"
INTEL_FILES = (
    "bin/mpiexec.hydra",
    "bin/hydra_bstrap_proxy",
    "bin/hydra_pmi_proxy",
    "lib/libmpi.so.12",
    "opt/mpi/etc/tuning_generic_shm.dat",
)
LIBRARIES = {"openmpi": "libmpi.so.40", "mpich": "libmpich.so.12", "intelmpi": "/opt/intel/lib/libmpi.so.12"}
# A library may bind its rank anew when it starts, so the rank reports after MPI_Init.
RANK = """import ctypes, os, sys
mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
assert mpi.MPI_Init(None, None) == 0
with open("/tmp/ranks/" + (os.getenv("PMI_RANK") or os.getenv("OMPI_COMM_WORLD_RANK")), "w") as report:
    print(*os.sched_getaffinity(0), sep=",", file=report)
mpi.MPI_Finalize()
"""
ARGUMENT = 'it\'s "$HOME"  *;'
# Each rank saves its mask, its argument, and a variable that only an option of the launcher sets.
SHOW = """#!/bin/sh
echo "$(awk '/Cpus_allowed_list/ {print $2}' /proc/$$/status) $FOO $1$ROCR_VISIBLE_DEVICES" \
    >"/tmp/ranks/${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}"
"""
OWN_CPUS = "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status"

# Each thread prints its rank, number and CPUs. With an argument, the threads share that many milliseconds of
# work instead, and two on one core each take four times as long: so the best layout is every core, without SMT.
PROBE = r"""
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("SLURM_PROCID") ?: "0";
    int used[16] = {0};
#pragma omp parallel
    {
        cpu_set_t mask;
        char cpus[64] = "", *end = cpus;
        int cpu = sched_getcpu();
        sched_getaffinity(0, sizeof mask, &mask);
        for (int n = 0; n < 16; n++)
            if (CPU_ISSET(n, &mask))
                end += sprintf(end, "%d,", n);
        used[cpu] = 1;
#pragma omp barrier
        if (argc > 1)
            usleep(1000 * atoi(argv[1]) / omp_get_num_threads() * (used[cpu ^ 1] ? 4 : 1));
        else
            printf("%s %d %s\n", rank, omp_get_thread_num(), cpus);
    }
}
"""
SLURM_CONF = """ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
StateSaveLocation=/var/tmp/slurmctld
SlurmdSpoolDir=/var/tmp/slurmd
SlurmdParameters=l3cache_as_socket
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup,task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
MpiDefault=none
MessageTimeout=60
Epilog={epilog}
"""


@pytest.fixture(scope="module", autouse=True)
def _prepared(guest, tmp_path_factory):
    probe = tmp_path_factory.mktemp("probe") / "probe"
    subprocess.run(["gcc", "-fopenmp", "-xc", "-", "-o", probe], input=PROBE.encode(), check=True)
    guest.put(probe, "/usr/local/bin/probe")
    guest.write("/root/rank.py", RANK)
    guest.write("/usr/local/bin/show", SHOW)
    guest.run("chmod +x /usr/local/bin/show")
    guest.run("mkdir -p /opt/intel/bin /opt/intel/lib /opt/intel/opt/mpi/etc")
    for name in INTEL_FILES:
        guest.put(INTEL_FOLDER / name, f"/opt/intel/{name}")
    guest.install_ours()
    guest.run("useradd -m ann; useradd -m bob")
    # slurmd's Delegate=yes turns on the cpuset controller, which before Linux 6.2 undoes systemd's affinity.
    guest.run("systemctl disable slurmd")
    # Threads that spin while they wait would starve the emulator.
    guest.write("/etc/environment", "OMP_WAIT_POLICY=passive\n")
    guest.reconnect()


def threads(guest, command):
    """For each rank, the CPUs of each of its threads."""
    ranks = {}
    for rank, _, cpus in sorted((int(r), int(t), c) for r, t, c in map(str.split, out(guest, command).splitlines())):
        ranks.setdefault(rank, []).append(cpulist.to_text(cpulist.parse(cpus)))
    return list(ranks.values())


def by_mpirun(options):
    return MPI + f'eval "$(epyc-tune pin {options} --format openmpi)" probe'


def by_rankfile(options):
    line = "$(sed -n 's/^# Open MPI 4: //p' FILE | sed s/PROGRAM/probe/)"
    return MPI + f'epyc-tune pin {options} --format rankfile >FILE && eval "{line}"'


def by_appfile(options):
    return MPI + f"epyc-tune pin {options} --format appfile -- probe >FILE && mpirun --bind-to none --app FILE"


@pytest.mark.parametrize("launcher", [by_mpirun, by_rankfile, by_appfile])
def test_hybrid_ranks_and_threads_are_where_planned(guest, launcher):
    expected = [["0-1", "2-3"], ["4-5", "6-7"], ["8-9", "10-11"], ["12-13", "14-15"]]
    assert threads(guest, launcher("--threads-per-rank 2")) == expected


def masks(guest, form, options, prefix=""):
    """The mask that each rank of a real MPI program reports."""
    intel = "export I_MPI_ROOT=/opt/intel I_MPI_FABRICS=shm PATH=/opt/intel/bin:$PATH; " if form == "intelmpi" else ""
    line = f"epyc-tune pin {options} --format {form} -- python3 /root/rank.py {LIBRARIES[form]}"
    guest.write("/root/job", f'{MPI}{intel}rm -rf /tmp/ranks; mkdir /tmp/ranks; launch=$({line}) && eval "$launch"')
    guest.run(f"{prefix} sh /root/job", timeout=300)
    return [cpulist.to_text(cpulist.parse(text)) for text in out(guest, "cat /tmp/ranks/*").split()]


@pytest.mark.parametrize("form", LIBRARIES)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--ranks-per socket", ["0-7", "8-15"]),
        ("--threads-per-rank 4 --smt", CCXS),
        ("--cores-per-l3 1 --threads-per-rank 2", ["0-1,4-5", "8-9,12-13"]),
        ("--ranks 3", ["0-1", "4-5", "8-9"]),
    ],
)
def test_mpi_ranks_report_our_masks(guest, form, options, expected):
    assert masks(guest, form, options) == expected


@pytest.mark.parametrize("form", LIBRARIES)
def test_mpi_ranks_inside_a_cpuset(guest, form):
    scope = "systemd-run -q --scope -p AllowedCPUs=4-11"
    assert masks(guest, form, "--threads-per-rank 2", scope) == ["4-7", "8-11"]


def started(guest, options, more, through="sh"):
    """What each rank of --exec saw, and the masks that pin prints in the same place."""
    job = f"""#!/bin/sh
        {MPI} rm -rf /tmp/ranks; mkdir /tmp/ranks
        epyc-tune pin {options} --format json >/root/planned && epyc-tune pin {options} --exec {more}"""
    guest.write("/root/job", job)
    guest.run(f"cd /root; : >said; {through} job || {{ cat said >&2; false; }}", timeout=300)
    planned = [rank["cpus"] for rank in json.loads(out(guest, "cat /root/planned"))["ranks"]]
    return out(guest, "cat /tmp/ranks/*").splitlines(), planned


@pytest.mark.parametrize("options", ["--ranks-per socket", "--ranks 3"])
@pytest.mark.parametrize(
    "launcher", ["--launcher-arg -x --launcher-arg FOO=1", "--format mpich --launcher-arg '-genv FOO 1'"]
)
def test_exec_starts_ranks_with_an_argument_and_a_launchers_option(guest, launcher, options):
    seen, planned = started(guest, options, f"{launcher} -- show {shlex.quote(ARGUMENT)}")
    assert seen == [f"{cpus} 1 {ARGUMENT}" for cpus in planned]


@pytest.mark.parametrize("form", ["openmpi", "mpich"])
def test_exec_gives_the_job_its_input_and_ends_with_its_status(guest, form):
    line = f"{MPI} epyc-tune pin --ranks 1 --format {form} --exec -- sh -c 'read a; echo $a; exit 42'"
    done = guest.run(line, input="hello\n", check=False)
    assert (done.returncode, done.stdout.split()[0]) == (42, "hello")


def test_threads_of_wide_ranks_are_on_a_core_each(guest):
    expected = [["0-1", "2-3", "4-5", "6-7"], ["8-9", "10-11", "12-13", "14-15"]]
    assert threads(guest, by_mpirun("--ranks-per socket")) == expected


@pytest.mark.parametrize("launcher", [by_mpirun, by_rankfile])
def test_ranks_on_smt_siblings(guest, launcher):
    assert threads(guest, launcher("--cpus 6-7,12 --smt")) == [["6"], ["7"], ["12"]]


def test_a_rankfile_inside_a_cpuset(guest):
    guest.write("/root/job", by_rankfile("--cores-per-l3 1"))
    assert threads(guest, "systemd-run -q --scope -p AllowedCPUs=4-11 sh /root/job") == [["4-5"], ["8-9"]]


def test_openmp_threads_are_on_our_places(guest):
    program = 'eval "$(epyc-tune pin {} --format omp)"; probe'
    assert threads(guest, program.format("--cores-per-l3 1")) == [["0-1", "4-5", "8-9", "12-13"]]
    assert threads(guest, program.format("")) == [[ccx for ccx in CCXS for _ in range(2)]]


def start_jobs(guest, users, options=""):
    """Starts the jobs all at once. Returns a map from each job's CPU list to its pid."""
    job = f"umask 077; echo $$ >/tmp/jobs/$0; exec epyc-tune run {options} -- sleep 600"
    starts = [f"runuser -u {user} -- sh -c '{job}' {n} >/dev/null 2>&1 </dev/null &" for n, user in enumerate(users)]
    guest.run("rm -rf /tmp/jobs; mkdir -m 1777 /tmp/jobs; cd /; " + " ".join(starts))
    steps.wait_for(guest, f"[ $(cat /tmp/jobs/* | xargs -r ps -o comm= | grep -c sleep) = {len(users)} ]")
    return {steps.affinity(guest, pid): pid for pid in out(guest, "cat /tmp/jobs/*").split()}


def test_simultaneous_jobs_of_several_users_get_a_ccx_each_and_sigkill_frees_one(guest):
    jobs = start_jobs(guest, ["ann", "bob", "root", "ann"])
    assert sorted(jobs) == sorted(CCXS)
    assert " prefer:1 " in out(guest, f"head -1 /proc/{jobs['8-11']}/numa_maps")
    guest.run(f"kill -KILL {jobs.pop('8-11')}")
    successor = start_jobs(guest, ["bob"])
    assert list(successor) == ["8-11"]
    guest.run("kill " + " ".join([*jobs.values(), *successor.values()]))


def test_two_jobs_that_each_need_most_of_a_node_land_on_different_nodes(guest):
    def policies(options):
        jobs = start_jobs(guest, ["ann", "bob"], options)
        found = {cpus: out(guest, f"head -1 /proc/{pid}/numa_maps").split()[1] for cpus, pid in jobs.items()}
        third = guest.run(f"epyc-tune run {options} -- head -1 /proc/self/numa_maps")
        guest.run("kill " + " ".join(jobs.values()))
        return found, third

    assert policies("--cores 1")[0] == {"0-1": "prefer:0", "4-5": "prefer:0"}
    found, third = policies("--cores 1 --needs 1200M")
    assert found == {"0-1": "prefer:0", "8-9": "prefer:1"}
    assert " interleave:0-1 " in third.stdout and "No node has" in third.stderr


def test_a_job_avoids_unclaimed_load_and_can_interleave(guest):
    guest.run("systemd-run -q --unit=hog taskset -c 0 sh -c 'while :; do :; done'")
    try:
        assert out(guest, f"epyc-tune run -- {OWN_CPUS}") in CCXS[1:]
    finally:
        guest.run("systemctl stop hog")
    assert " interleave:0-1 " in out(guest, "epyc-tune run --memory interleave -- head -1 /proc/self/numa_maps")


def test_sweep_finds_the_known_best_layout(guest):
    result = json.loads(guest.run("epyc-tune sweep --runs 4 --format json -- probe 6000", timeout=180).stdout)
    assert result["verdict"] == "best", result
    assert result["best"] == [{"cores_per_l3": 2, "threads_per_rank": 1, "smt": False}]


def test_sweep_reports_a_tie(guest):
    assert "Tie: " in out(guest, "epyc-tune sweep --runs 3 -- sleep 0.5")


def test_under_kvm_host_a_job_leaves_the_confined_slice(guest):
    activate(guest, "epyc-kvm-host")
    login = "cd /; systemd-run -q --scope --slice=user.slice"
    assert out(guest, f"{login} {OWN_CPUS}") == "0-1,8-9"
    assert out(guest, f"{login} epyc-tune run -- {OWN_CPUS}") in ("4-7", "12-15")
    refused = guest.run(f"{login} runuser -u ann -- epyc-tune run -- sh -c 'id -Gn; probe'", check=False)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "user.slice allows CPUs 0-1,8-9" in refused.stderr
    groups, *places = out(guest, f"{login} {refused.stderr.partition(': sudo ')[2]}").splitlines()
    assert groups == "ann"
    assert sorted(line.split()[2] for line in places) in (["4,5,", "6,7,"], ["12,13,", "14,15,"])


def test_under_lowlatency_a_login_shells_job_lands_on_isolated_cpus(guest):
    activate(guest, "epyc-lowlatency")
    guest.reboot()
    assert out(guest, OWN_CPUS) == steps.HOUSEKEEPING
    assert sorted(start_jobs(guest, ["ann", "root"])) == ["12-15", "4-7"]
    guest.run("kill $(cat /tmp/jobs/*)")
    assert threads(guest, by_mpirun("--threads-per-rank 2")) == [["4-5", "6-7"], ["12-13", "14-15"]]


@pytest.mark.parametrize("form", LIBRARIES)
def test_under_lowlatency_ranks_leave_the_launchers_mask(guest, form):
    assert masks(guest, form, "--ranks-per socket") == ["4-7", "12-15"]


def fields(line):
    return dict(word.split("=", 1) for word in line.split())


def test_slurm_accepts_the_node_line(guest):
    ours, theirs = fields(out(guest, "epyc-tune pin --format slurm")), fields(out(guest, "slurmd -C | head -1"))
    assert ours == {**{key: theirs.get(key) for key in ours}, "CpuSpecList": steps.HOUSEKEEPING}
    guest.write("/etc/slurm/cgroup.conf", "ConstrainCores=yes\n")
    guest.write("/etc/slurm/slurm.conf", SLURM_CONF.format(name=ours["NodeName"], epilog=EPILOG))
    line = out(guest, "epyc-tune pin --format slurm")
    assert "SocketsPerBoard=4 CoresPerSocket=2" in line
    nodes = f"{line} NodeAddr=127.0.0.1\nPartitionName=all Nodes=ALL Default=YES\n"
    guest.run("cat >>/etc/slurm/slurm.conf", input=nodes)
    guest.run("mkdir -p /var/tmp/slurmctld /var/tmp/slurmd; systemctl restart munge slurmctld slurmd")
    steps.wait_for(guest, '[ "$(sinfo -ho %t)" = idle ] || ! systemctl is-active -q slurmd')
    assert out(guest, "sinfo -ho %t") == "idle", out(guest, "journalctl -u slurmd -u slurmctld")


def test_a_slurm_job_gets_no_housekeeping_cpu_and_the_epilog_runs(guest):
    drops = "awk '/drop_pagecache/ {print $2}' /proc/vmstat"
    before = out(guest, drops)
    guest.write(
        "/root/job",
        f"""srun -n1 -c8 {OWN_CPUS} >/root/whole
        srun -n1 -c2 sh -c "probe; epyc-tune run -- probe" >/root/part
        srun -n1 -c4 epyc-tune run --cores auto --dry-run >/root/auto 2>&1
        eval "$(epyc-tune pin --threads-per-rank 2 --format srun)" probe >/root/pinned""",
    )
    guest.run("OMP_NUM_THREADS=1 salloc --exclusive sh -e /root/job", timeout=180)
    assert out(guest, "cat /root/whole") == steps.ISOLATED
    ((given, used),) = threads(guest, "cat /root/part")
    assert used == given
    assert out(guest, "grep -v spread /root/auto").startswith("2 cores in CCX")
    assert threads(guest, "cat /root/pinned") == [["4-5", "6-7"], ["12-13", "14-15"]]
    steps.wait_for(guest, f"[ $({drops}) -gt {before} ]")


@pytest.mark.parametrize(
    ("options", "binding", "expected"),
    [
        ("", "--cpu-bind=cores", ["4-5", "6-7", "12-13", "14-15"]),
        ("--ranks-per socket", "--cpu-bind=cores", ["4-7", "12-15"]),
        ("--threads-per-rank 4", "--cpu-bind=cores", [steps.ISOLATED]),
        ("--smt", "--cpu-bind=threads", ["4", "5", "6", "7", "12", "13", "14", "15"]),
        ("--smt --threads-per-rank 4", "--cpu-bind=threads", ["4-7", "12-15"]),
        ("--smt --ranks 3", "--cpu-bind=map_cpu", ["4", "6", "12"]),
    ],
)
def test_sruns_short_lines_give_our_masks(guest, options, binding, expected):
    guest.write("/root/rank", f"echo $SLURM_PROCID $({OWN_CPUS})")
    job = f'#!/bin/sh\nlaunch=$(epyc-tune pin {options} --format srun) && echo "$launch" >&2 && eval "$launch" sh rank'
    guest.run("cd /root; sbatch --wait --exclusive -o ranks -e line || cat line >&2", input=job, timeout=180)
    assert binding in out(guest, "cat /root/line")
    assert out(guest, "sort -n /root/ranks | cut -d' ' -f2").split() == expected, out(guest, "cat /root/line")


SBATCH = "sbatch --wait -o said"


@pytest.mark.parametrize("options", ["--ranks-per socket", "--smt --ranks 3"])
def test_in_a_slurm_job_exec_uses_srun(guest, options):
    more = f"--launcher-arg --export=ALL,FOO=1 -- show {shlex.quote(ARGUMENT)}"
    seen, planned = started(guest, options, more, f"{SBATCH} --exclusive")
    assert seen == [f"{cpus} 1 {ARGUMENT}" for cpus in planned]


def test_slurm_gives_a_job_its_need(guest):
    run = "epyc-tune run --cores auto --dry-run"
    guest.run(f"cd /root; {SBATCH} -n2 -c2 --mem 300M --wrap '{run}; srun -c2 {run}'", timeout=180)
    assert re.findall("; ([0-9]+) MiB on node ", out(guest, "cat /root/said")) == ["300", "150", "150"]


WITH_GPUS = "export PATH=/root/cards:$PATH;"


def test_slurm_takes_our_gres_conf(guest, tmp_path):
    """Two made-up GPUs on each node are added to hwloc's view of the guest. Their device files have no driver."""
    (tmp_path / "guest.xml").write_text(out(guest, "lstopo-no-graphics --no-io --of xml"))
    cards = [(n // 2, 0x40 + n, MI50, f"renderD{128 + n}") for n in range(4)]
    guest.put(capture(tmp_path, tmp_path / "guest.xml", *cards), "/root/cards.xml")
    lstopo = '#!/bin/sh\nexec /usr/bin/lstopo-no-graphics -i /root/cards.xml "$@"\n'
    guest.run("install -D /dev/stdin /root/cards/lstopo-no-graphics", input=lstopo)
    guest.run("mkdir -p /dev/dri; for n in 128 129 130 131; do mknod /dev/dri/renderD$n c 226 $n; done")
    guest.run(f"{WITH_GPUS} epyc-tune pin --format gres >/etc/slurm/gres.conf")
    line = out(guest, f"{WITH_GPUS} epyc-tune pin --format slurm")
    guest.run(f"sed -i 's/^NodeName=.*/GresTypes=gpu\\n{line} NodeAddr=127.0.0.1/' /etc/slurm/slurm.conf")
    guest.run("echo ConstrainDevices=yes >>/etc/slurm/cgroup.conf; systemctl restart slurmctld slurmd")
    steps.wait_for(guest, "scontrol show node | grep -qF 'Gres=gpu:4(S:0-3)'")
    steps.wait_for(guest, '[ "$(sinfo -ho %t)" = idle ]')


def test_ranks_share_the_gpus_of_a_whole_node(guest):
    seen, _ = started(guest, "--ranks-per-gpu 1", "-- show", f"{WITH_GPUS} {SBATCH} --exclusive --gres gpu:4")
    assert seen == ["4-5  0", "6-7  1", "12-13  2", "14-15  3"]


def test_a_job_with_the_second_sockets_gpus_runs_there_and_numbers_them_from_0(guest):
    half = "--gres gpu:2 --gres-flags enforce-binding --ntasks 2 --cpus-per-task 2 --mem 100M"
    first = out(guest, f"cd /root; sbatch --parsable {half} --wrap 'sleep 600'")
    steps.wait_for(guest, f"squeue -ht running -j {first} | grep -q .")
    seen, _ = started(guest, "--ranks-per gpu", "-- show", f"{WITH_GPUS} {SBATCH} {half}")
    guest.run(f"scancel {first}")
    assert seen == ["12-13  0", "14-15  1"]
