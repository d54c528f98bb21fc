"""The launcher command and variables that start a layout, and their form as shell text."""

import shlex
from typing import Iterable, List, NamedTuple, Sequence

from tuned_epyc import units
from tuned_epyc.jobs.layout import Layout
from tuned_epyc.jobs.openmp import Variables


class Launch(NamedTuple):
    note: str
    variables: Variables
    words: List[str]  # The launcher and its options. The caller appends the program.


def masks(layout: Layout) -> str:
    return ",".join(hex(sum(1 << cpu for cpu in rank.cpus)) for rank in layout.ranks)


def own_entry(local_rank: str) -> str:
    """Shell code for a rank's entry in the /-separated list in $0. The launcher numbers ranks in that variable."""
    return f'$(echo "$0" | cut -d/ -f$(({local_rank} + 1)))'


def gpu_wrapper(layout: Layout, local_rank: str) -> List[str]:
    """The words that give each rank the variables of its GPU, since a launcher gives all ranks the same ones."""
    entries = [" ".join(assignments(rank.gpu.variables)) for rank in layout.ranks if rank.gpu]
    return ["sh", "-c", f'export {own_entry(local_rank)} && exec "$@"', "/".join(entries)] if entries else []


def summary(layout: Layout) -> str:
    return f"{units.count(len(layout.ranks), 'rank')} of {units.count(layout.threads_per_rank, 'thread')} on each host"


def quote(words: Iterable[str]) -> str:
    return " ".join(map(shlex.quote, words))


def assignments(variables: Variables) -> List[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]


def exports(variables: Variables) -> str:
    return "\n".join("export " + assignment for assignment in assignments(variables))


def command_line(launch: Launch, program: Sequence[str]) -> str:
    """The command comes last, so that any words after `eval "$(...)"` become its arguments."""
    return f"# {launch.note}\n" + " ".join([*assignments(launch.variables), quote([*launch.words, *program])])
