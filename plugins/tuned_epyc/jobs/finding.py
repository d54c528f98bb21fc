"""Finds the launcher for `pin --exec`."""

import os
import shutil
from typing import Optional

from tuned_epyc import process
from tuned_epyc.errors import UserError
from tuned_epyc.jobs.launchers import Launcher

# What each MPI's launcher says of itself. Intel's is built on MPICH's, so it is looked for first.
_SIGNS = {Launcher.INTEL_MPI: ("Intel",), Launcher.MPICH: ("HYDRA",), Launcher.OPEN_MPI: ("Open MPI", "OpenRTE")}


def launcher() -> Launcher:
    if "SLURM_JOB_ID" in os.environ:
        return Launcher.SRUN
    program = next(filter(shutil.which, ("mpirun", "mpiexec.hydra")), None)
    found = _maker_of(program) if program else None
    if found is None:
        problem = f"{program} is not from Open MPI, MPICH or Intel MPI" if program else "there is no MPI on the PATH"
        raise UserError(problem, "Load your MPI's module, or name the launcher with --format. For no MPI, that is omp.")
    return found


def check(wanted: Launcher, program: str) -> None:
    """Another MPI's launcher of the same name would fail, or would start the ranks unbound."""
    fix = f"Put the launcher of {wanted} first on the PATH, or choose another --format."
    if not shutil.which(program):
        raise UserError(f"{program} is not on the PATH", fix)
    found = None if wanted == Launcher.SRUN else _maker_of(program)
    if found not in (None, wanted):
        raise UserError(f"the {program} on the PATH is that of {found}, and not of {wanted}", fix)


def _maker_of(program: str) -> Optional[Launcher]:
    done = process.run([program, "--version"])
    first = "".join((done.out + done.err).strip().splitlines()[:1])
    return next((maker for maker, signs in _SIGNS.items() if any(sign in first for sign in signs)), None)
