"""How `pin --exec` finds its launcher, and what it hands over. tests/interop starts the real launchers."""

import os
import shutil
import signal

import pytest

from gpu_cases import H200, capture
from machines import epyc_tune

OPEN_MPI, MPICH, INTEL = "mpirun (Open MPI) 4.1.4", "HYDRA build details:", "Intel(R) MPI Library for Linux* OS"
LAUNCHER = '#!/bin/sh\n[ "$1" = --version ] && echo "{}" && exit\nprintf "%s\\n" "${{0##*/}} $I_MPI_PIN" "$@"\n'


@pytest.fixture
def pin(tmp_path):
    """Runs pin with nothing on the PATH but hwloc and launchers that print their arguments."""
    path = capture(tmp_path, "pack:2 [numa] l3:2 core:4 pu:1", (0, 1, H200), (1, 2, H200))
    (tmp_path / "lstopo-no-graphics").symlink_to(shutil.which("lstopo-no-graphics"))

    def run(banner, *words, **variables):
        for name in ("mpirun", "mpiexec.hydra", "srun") if banner else ():
            (tmp_path / name).write_text(LAUNCHER.format(banner))
            (tmp_path / name).chmod(0o755)
        return epyc_tune("pin", "--topology", path, "--profile", "hpc", *words, env={"PATH": tmp_path, **variables})

    return run


@pytest.mark.parametrize(
    ("banner", "options", "variables", "expected"),
    [
        (OPEN_MPI, [], {}, "mpirun "),
        (MPICH, [], {}, "mpiexec.hydra "),
        (INTEL, [], {}, "mpiexec.hydra 1"),
        (OPEN_MPI, [], {"SLURM_JOB_ID": "7"}, "srun "),
        (OPEN_MPI, ["--format", "openmpi"], {"SLURM_JOB_ID": "7"}, "mpirun "),
    ],
)
def test_the_launcher_is_the_named_one_else_srun_else_the_mpi_on_the_path(pin, banner, options, variables, expected):
    assert pin(banner, *options, "--exec", "--", "./a", **variables).stdout.splitlines()[0] == expected


@pytest.mark.parametrize("layout", ["--ranks-per socket", "--ranks 3", "--ranks-per-gpu 2"])
@pytest.mark.parametrize("form", ["openmpi", "srun"])
def test_a_launchers_options_come_first_and_the_programs_arguments_last(pin, form, layout):
    options = ["--launcher-arg", "-x", "--launcher-arg", "A=b c", "--launcher-arg=--mca a 'b c'", "--launcher-arg=-v"]
    program = ["./a", 'it\'s "$HOME" *', "--launcher-arg", "-x", "--", ""]
    words = pin(OPEN_MPI, *layout.split(), *options, "--format", form, "--exec", "--", *program).stdout.splitlines()
    assert words[1:7] == ["-x", "A=b c", "--mca", "a", "b c", "-v"]
    assert words[-6:] == program


@pytest.mark.parametrize(
    ("banner", "words", "message"),
    [
        (None, "--exec -- a", "no MPI on the PATH"),
        (None, "--exec --format srun -- a", "srun is not on the PATH"),
        ("Other MPI", "--exec -- a", "not from Open MPI"),
        (INTEL, "--exec --format mpich -- a", "is that of intelmpi"),
        (OPEN_MPI, "--exec", "needs a program"),
        (OPEN_MPI, "--exec -- -x FOO=1 a", "--launcher-arg"),
        (OPEN_MPI, "--exec -- a : b", "a second program"),
        (OPEN_MPI, "--exec --format json -- a", "cannot start --format json"),
        (OPEN_MPI, "--exec --format omp -- a", "Leave out --topology"),
        (OPEN_MPI, "--exec --launcher-arg -- a", "expected one argument"),
        (OPEN_MPI, "--exec a --launcher-arg -v", "stands after the program"),
        (OPEN_MPI, "--exec --launcher-arg=-np --launcher-arg 1 -- a", "pin's own options"),
        (OPEN_MPI, "--exec --launcher-arg=-x --launcher-arg OMP_NUM_THREADS=5 -- a", "env OMP_NUM_THREADS=VALUE"),
        (MPICH, "--exec --launcher-arg=-genv --launcher-arg OMP_NUM_THREADS -- a", "env OMP_NUM_THREADS=VALUE"),
        (OPEN_MPI, "--exec --format srun --launcher-arg=--cpu-bind=none -- a", "the layout sets too"),
        (OPEN_MPI, "--launcher-arg -v", "has no launcher"),
    ],
)
def test_refusals(pin, banner, words, message):
    done = pin(banner, *words.split())
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_a_printed_line_that_takes_no_launchers_option_at_its_end_says_so(pin):
    assert "--launcher-arg" in pin(None, "--ranks", 3, "--format", "openmpi").stdout
    assert "--launcher-arg" not in pin(None, "--format", "openmpi").stdout


def test_the_mask_the_input_the_status_and_signals_are_the_jobs_own():
    cpu = max(os.sched_getaffinity(0))
    start = ("pin", "--profile", "hpc", "--cpus", cpu, "--format", "omp", "--exec", "--", "sh", "-c")
    done = epyc_tune(*start, 'cat; echo "$OMP_PLACES"; grep Cpus_allowed_list /proc/$$/status; exit 42', input="x\n")
    assert (done.returncode, done.stdout.split()) == (42, ["x", f"{{{cpu}}}", "Cpus_allowed_list:", str(cpu)])
    assert epyc_tune(*start, "kill -PIPE $$").returncode == -signal.SIGPIPE
