"""Choosing cores, claiming them, and the `run` command."""

import errno
import fcntl
import fnmatch
import functools
import os
import re
import signal
import subprocess
import sys

import pytest

from machines import EPYC_7702, GUEST, M32, ROOT, SCRIPT, epyc_tune, machine
from tuned_epyc import cpulist
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import choice, claiming, memory, start
from tuned_epyc.jobs.pool import Pool
from tuned_epyc.owners import claims

NPS2 = machine(sockets=2, nodes=2, ccxs=2, cores=4, threads=1)

pytestmark = pytest.mark.xdist_group("real-cpus")


def chosen(topology, count, held=(), busy="", pool=None):
    cpus = cpulist.parse(pool) if pool else topology.online
    claimed = [cpulist.parse(text) for text in held]
    return cpulist.to_text(choice.choose(topology, cpus, count, claimed, cpulist.parse(busy)).cpus)


@pytest.mark.parametrize(
    ("count", "held", "busy", "expected"),
    [
        (None, [], "", "0-3"),
        (None, ["0", "4-7"], "9", "12-15"),
        (2, ["0"], "4", "8-9"),
        (1, ["0-1", "4", *(f"{first}-{first + 2}" for first in range(8, 32, 4))], "", "5"),
        (1, ["0"], "4-31", "1"),
        (6, ["0"], "", "8-13"),
        (12, ["0"], "", "16-27"),
        (20, ["0"], "", "8-11,16-31"),
        (4, [str(first) for first in range(0, 32, 4)], "", "1-3,5"),
    ],
)
def test_least_busy_ccx_else_smallest_span(count, held, busy, expected):
    assert chosen(NPS2, count, held, busy) == expected


def test_a_core_comes_with_its_sibling_and_from_the_pool():
    assert chosen(EPYC_7702, 2, pool="4-63,132-191") == "4-5,132-133"
    assert chosen(M32, None, pool="6-31") == "8-15"


def test_a_full_machine_is_shared_evenly():
    held = []
    for _ in range(8):
        last = choice.choose(GUEST, GUEST.online, None, held, frozenset())
        held.append(last.cpus)
    assert sorted(held, key=min) == sorted(GUEST.ccxs * 2, key=min)
    assert last.shared == last.cpus


def test_too_many_cores_are_refused():
    with pytest.raises(UserError, match=r"the limit here is 12 cores \(CPUs 8-31\)"):
        chosen(M32, 13, pool="8-31")


def test_memory_is_preferred_or_interleaved_but_never_bound():
    assert memory.local(NPS2, cpulist.parse("8-9")) == (memory.Mode.PREFERRED, {1})
    assert memory.local(NPS2, cpulist.parse("4-11")) == (memory.Mode.DEFAULT, set())
    assert memory.local(machine(memory=0), cpulist.parse("0")) == (memory.Mode.DEFAULT, set())
    assert memory.interleaved(NPS2, cpulist.parse("8-23")) == (memory.Mode.INTERLEAVE, {1, 2})
    assert memory.interleaved(NPS2, cpulist.parse("16")) == (memory.Mode.INTERLEAVE, {2, 3})
    assert memory.interleaved(GUEST, cpulist.parse("0")) == (memory.Mode.INTERLEAVE, {0, 1})


def test_only_lasting_load_counts(tmp_path):
    working = iter([{1, 2}, {2, 3}])
    ticks = {cpu: [0, 0] for cpu in range(4)}

    class Loaded(Host):
        def sleep(self, _):
            now = next(working)
            for cpu, times in ticks.items():
                times[cpu not in now] += 10

        def get(self, _):
            return "cpu 0 0 0 0 0\n" + "".join(f"cpu{n} {work} 0 0 {idle} 0 0\n" for n, (work, idle) in ticks.items())

    assert start.busy_cpus(Loaded(str(tmp_path)), frozenset(range(5))) == {2}


@pytest.fixture
def host(tmp_path):
    """A host with real processes, no load, and a private folder of claims."""
    for folder in (claims.FOLDER, claims.WITHOUT_PACKAGE):
        os.makedirs(f"{tmp_path}{folder}")
        os.chmod(f"{tmp_path}{folder}", 0o1777)
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/self").symlink_to("/proc/self")
    return Host(str(tmp_path))


JOB = """
import os, sys
from machines import M32
from tuned_epyc.host.system import Host
from tuned_epyc.jobs import claiming, start
from tuned_epyc.jobs.pool import Pool
claiming.LOCK_SECONDS = 600
print(flush=True)
input()
pool = Pool(M32.online, None, frozenset())
print(min(start.claim(Host(sys.argv[1]), M32, pool, start.Wish(1), False)[0].cpus), flush=True)
os.execvp("cat", ["cat"])
"""


@pytest.fixture
def jobs(host):
    """Starts jobs at the same moment. Returns a map from each job's first CPU to its process."""
    started = []
    variables = {**os.environ, "PYTHONPATH": f"{ROOT}/plugins:{ROOT}/tests/unit"}

    def run(count, visible=True):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        new = [subprocess.Popen([sys.executable, "-c", JOB, host.root], env=variables, **pipes) for _ in range(count)]
        started.extend(new)
        for job in new:
            job.stdout.readline()
            if visible:
                os.symlink(f"/proc/{job.pid}", host.path(f"/proc/{job.pid}"))
        for job in new:
            job.stdin.write(b"\n")
        return {int(job.stdout.readline()): job for job in new}

    yield run
    for job in started:
        job.kill()
        job.communicate()


def test_jobs_that_start_together_get_a_ccx_each_and_a_killed_one_frees_it(host, jobs):
    running = jobs(4)
    assert sorted(running) == [0, 8, 16, 24]
    running[16].kill()
    # Dead, but not yet reaped.
    os.waitid(os.P_PID, running[16].pid, os.WEXITED | os.WNOWAIT)
    assert list(jobs(1)) == [16]
    assert len(host.names(claims.FOLDER)) == 4


def test_a_claim_holds_where_proc_hides_its_process(host, jobs):
    job = jobs(1, visible=False)[0]
    assert claims.held(host) == [{0, 1}]
    job.kill()
    job.wait()
    assert claims.held(host) == []


def test_a_reused_pid_and_stray_files_claim_nothing(host, jobs):
    jobs(1)
    (name,) = host.names(claims.FOLDER)
    folder = host.path(claims.FOLDER)
    os.rename(f"{folder}/{name}", f"{folder}/{name}0")
    os.mkfifo(f"{folder}/{name}")
    os.symlink("8", f"{folder}/epyc-tune-claim.1.1.1")
    assert claims.held(host) == []
    claiming.take(host, claims.JOB, "3")
    assert [found for found in host.names(claims.FOLDER) if f".{os.getpid()}." not in found] == [
        "epyc-tune-claim.1.1.1",
        name,
    ]


def claim(host):
    chosen, _, warnings = start.claim(host, M32, Pool(M32.online, None, frozenset()), start.Wish(1), False)
    return chosen, warnings


def test_a_second_claim_of_one_process_replaces_the_first(host):
    for _ in range(2):
        assert claim(host) == (((frozenset([0, 1]),), frozenset()), ())
    assert len(host.names(claims.FOLDER)) == 1


@pytest.mark.parametrize("undo", [os.rmdir, lambda path: os.chmod(path, 0o755)], ids=["absent", "unmounted"])
def test_without_the_packages_folder_jobs_still_keep_apart(host, jobs, undo):
    undo(host.path(claims.FOLDER))
    assert sorted(jobs(2)) == [0, 8]
    assert len(host.names("/dev/shm")) == 2


def test_a_full_folder_only_warns(host, monkeypatch):
    def symlink(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "symlink", symlink)
    chosen, (warning,) = claim(host)
    assert chosen.cpus == {0, 1} and f"{claims.FOLDER} (No space left on device)" in warning


def test_a_stuck_lock_or_a_missing_folder_only_warns(host, monkeypatch):
    monkeypatch.setattr(claiming, "LOCK_SECONDS", 0.05)
    holder = os.open(host.path(claims.FOLDER), os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    assert "locked" in claim(host)[1][0]
    os.close(holder)
    monkeypatch.setattr(claims, "FOLDER", "/absent")
    monkeypatch.setattr(claims, "WITHOUT_PACKAGE", "/absent-too")
    assert "Cannot record" in claim(host)[1][0]


LAUNCHER = """
import runpy, sys
sys.path.insert(0, {library!r})
from tuned_epyc.owners import claims
claims.FOLDER, claims.WITHOUT_PACKAGE = {folder!r}, "/absent"
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.fixture
def epyc_run(tmp_path):
    """The real `epyc-tune run`, with its claims in a temporary folder."""
    folder, launcher = tmp_path / "claims", tmp_path / "launcher.py"
    folder.mkdir()
    folder.chmod(0o1777)
    launcher.write_text(LAUNCHER.format(library=f"{ROOT}/plugins", folder=str(folder), script=SCRIPT), "utf-8")
    return functools.partial(epyc_tune, "run", script=launcher)


def test_these_tests_leave_no_claim_in_the_real_folder(epyc_run, tmp_path):
    pid = int(epyc_run("--", "sh", "-c", "echo $$").stdout)
    claim = f"epyc-tune-claim.*.{pid}.*"
    assert fnmatch.filter(Host().names(claims.FOLDER) + Host().names(claims.WITHOUT_PACKAGE), claim) == []
    assert len(fnmatch.filter(os.listdir(tmp_path / "claims"), claim)) == 1


def test_a_need_is_recorded_beside_the_claim(epyc_run, tmp_path):
    pid = int(epyc_run("--needs", "3M", "--", "sh", "-c", "echo $$").stdout)
    (link,) = (tmp_path / "claims").glob(f"epyc-tune-needs.*.{pid}.*")
    assert os.readlink(str(link)).startswith(f"{3 << 20}@")


def test_the_job_is_bound_and_openmp_is_told(epyc_run):
    cpu = max(os.sched_getaffinity(0))
    show = 'grep Cpus_allowed_list /proc/self/status; echo "$OMP_NUM_THREADS" "$OMP_PLACES"'
    done = epyc_run("--cores", 1, "--", "sh", "-c", show, preexec_fn=lambda: os.sched_setaffinity(0, {cpu}))
    assert done.stdout.split() == ["Cpus_allowed_list:", str(cpu), "1", f"{{{cpu}}}"]


@pytest.mark.parametrize("locale", [{"LANG": "C"}, {"LC_CTYPE": "POSIX"}, {"LC_CTYPE": "C.UTF-8"}])
def test_the_job_keeps_the_callers_locale(epyc_run, locale):
    given = {"PATH": os.environ["PATH"], **locale}
    seen = dict(line.split("=", 1) for line in epyc_run("--", "env", env=given).stdout.splitlines())
    assert {name: value for name, value in seen.items() if not name.startswith("OMP_")} == given


def test_status_signals_arguments_and_input_pass_through(epyc_run):
    done = epyc_run("--", "sh", "-c", 'cat; printf "%s|" "$@"; exit 42', "sh", "--cores", "--", "a b", input="x")
    assert (done.returncode, done.stdout) == (42, "x--cores|--|a b|")
    assert epyc_run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no command"),
        (["--", "no-such-program"], "no such program"),
        (["--", "ls -l"], "sh -c"),
        (["--cores", "99999", "--", "true"], "the limit here is"),
        (["--cores", "all", "--", "true"], "or auto"),
        (["--node", "first", "--", "true"], "not a list of NUMA nodes"),
        (["--node", "", "--", "true"], "not a list of NUMA nodes"),
        (["--needs", "lots", "--", "true"], "--needs"),
        (["--needs", "900T", "--", "true"], "Run it on a larger machine"),
        (["--dry-run", "--", "no-such-program"], "no such program"),
    ],
)
def test_refusals(epyc_run, words, message):
    done = epyc_run(*words)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_manuals_lsf_line_places_a_whole_command_line(epyc_run, tmp_path):
    """LSF's manual says that it puts the job's command in place of %USRCMD, and gives the line to /bin/sh."""
    with open(f"{ROOT}/docs/eda-farm.md", encoding="utf-8") as manual:
        (line,) = re.findall(r"(?m)^JOB_STARTER = (.*)", manual.read())
    line = line.replace("/usr/bin/python3", sys.executable).replace("/usr/bin/epyc-tune", str(tmp_path / "launcher.py"))
    job = 'cd /; echo "$PWD  $OMP_NUM_THREADS $OMP_PROC_BIND."; exit 7'
    variables = {"LSB_JOBID": "1", "LSB_MCPU_HOSTS": "a 1", "OMP_NUM_THREADS": "3", "PYTHONHOME": "/absent"}
    done = subprocess.run(
        line.replace("%USRCMD", job),
        shell=True,
        env={"PATH": os.environ["PATH"], **variables},
        stdout=subprocess.PIPE,
        check=False,
    )
    assert (done.returncode, done.stdout) == (7, b"/  3 .\n")
    assert len(os.listdir(tmp_path / "claims")) == 1


def test_a_script_with_dos_line_ends_is_explained(epyc_run, tmp_path):
    script = tmp_path / "job"
    script.write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    script.chmod(0o755)
    done = epyc_run("--", script)
    assert done.returncode == 2
    assert "line ends" in done.stderr
