"""Narrows the GPUs that a job can open to those that its batch system, or its user, names in the environment."""

from typing import List, Mapping, Optional, Sequence

from tuned_epyc.errors import UserError, quoted
from tuned_epyc.machine import gpus
from tuned_epyc.machine.gpus import AMD, NVIDIA, Gpu

Environment = Mapping[str, str]

_CUDA, _ROCR = gpus.VARIABLES[NVIDIA], gpus.VARIABLES[AMD]
# HIP and OpenCL pick from what ROCR_VISIBLE_DEVICES leaves, by these variables.
_ABOVE_ROCR = ("HIP_VISIBLE_DEVICES", _CUDA, "GPU_DEVICE_ORDINAL")
_BY_SLURM = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_NO_GPU = ("", "-1", "NoDevFiles", "none", "void")


def are_named(environment: Environment) -> bool:
    return any(name in environment for name in (_ROCR, *_ABOVE_ROCR, *_BY_SLURM))


def among(environment: Environment, usable: Sequence[Gpu], are_all: bool) -> List[Gpu]:
    """`are_all` says that no cgroup or container hides a GPU, so that a number on the whole node is also the job's."""
    nvidia, amd = ([gpu for gpu in usable if gpu.device.vendor == maker] for maker in (NVIDIA, AMD))
    above = tuple(name for name in _ABOVE_ROCR if name in environment and not (nvidia and name == _CUDA))
    # Slurm can be told to set no variable of a runtime. It still sets these.
    by_slurm = next((name for name in _BY_SLURM if name in environment), None)
    if by_slurm and are_all and not any(name in environment for name in (_ROCR, *_ABOVE_ROCR)):
        return _named(environment, by_slurm, list(usable))
    _check_order(environment, nvidia)
    amd = _named(environment, _ROCR, amd)
    # Slurm gives all these variables one list, and does not mean it to apply twice.
    second = next((name for name in above if environment[name] != environment.get(_ROCR)), None)
    return _named(environment, _CUDA, nvidia) + [gpu._replace(reset=above) for gpu in _named(environment, second, amd)]


def _check_order(environment: Environment, nvidia: Sequence[Gpu]) -> None:
    """Batch systems count in PCI order. A user's own numbers may be CUDA's, which puts the fastest GPU first."""
    words = environment.get(_CUDA, "").split(",")
    is_ambiguous = any(map(str.isdecimal, words)) and len(words) < len(nvidia) and "SLURM_JOB_ID" not in environment
    are_mixed = len({gpu.device.pci_id for gpu in nvidia}) > 1
    if is_ambiguous and are_mixed and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        problem = f"the GPUs are of several models, so it is not known which of them {_CUDA} names"
        raise UserError(problem, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, and number them as nvidia-smi does.")


def _named(environment: Environment, variable: Optional[str], among: List[Gpu]) -> List[Gpu]:
    if variable is None or variable not in environment or not among:
        return among
    words = dict.fromkeys(word.strip() for word in environment[variable].split(","))
    return list(dict.fromkeys(_one(variable, word, among) for word in words if word not in _NO_GPU))


def _one(variable: str, word: str, among: List[Gpu]) -> Gpu:
    """A word is a place in the list, or a UUID, which may be cut short."""
    if word.isdecimal() and len(word) < 5:
        found = among[int(word) : int(word) + 1]
    else:
        found = [gpu for gpu in among if gpu.uuid.lower().startswith(word.lower())]
    if len(found) != 1:
        fix = f"Name GPUs by their numbers, from 0 to {len(among) - 1}, or unset it."
        fix = "A MIG instance cannot be placed. Ask for whole GPUs." if word.startswith("MIG-") else fix
        raise UserError(f"{variable} has {quoted(word)}, which is not one of the GPUs that this job can use", fix)
    return found[0]
