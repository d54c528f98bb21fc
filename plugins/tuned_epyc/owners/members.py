"""Which processes belong to each workload."""

import contextlib
import functools
import pwd
from typing import Callable, Dict, List, NamedTuple, Sequence

from tuned_epyc.host.system import Host
from tuned_epyc.host.tasks import Task
from tuned_epyc.owners import claims
from tuned_epyc.owners.threads import container_of, unit_of
from tuned_epyc.workloads.model import SLICE_PREFIX, Placed, Workload


class Member(NamedTuple):
    workload: str
    is_trusted: bool = True  # It may have the workload's real-time priorities.


NOBODY = Member("")


def find(
    host: Host, workloads: Sequence[Placed], containers: Dict[str, str], users: List[Task], cgroup: Callable[[int], str]
) -> Dict[int, Member]:
    """By pid: the processes of a workload's units and containers, or else what `run --workload` started.

    `containers` leads from a container's id to its workload, and `cgroup` from a pid to its cgroup.
    """
    sections = {placed.name: placed.workload for placed in workloads}
    groups = (
        {task.pid: cgroup(task.pid) for task in users}
        if any(w.units or w.containers for w in sections.values())
        else {}
    )
    owners = {path: _owner(sections, containers, path) for path in set(groups.values())}
    found = {pid: Member(owners[path]) for pid, path in groups.items() if owners[path]}
    running = set(owners.values())
    return {**_by_hand(host, {name: each for name, each in sections.items() if name not in running}, users), **found}


def _owner(sections: Dict[str, Workload], containers: Dict[str, str], cgroup: str) -> str:
    if cgroup.startswith("/" + SLICE_PREFIX):
        cgroup = cgroup.replace("-conmon-", "-")  # podman puts the container's monitor into the partition too.
    # A user may give a scope any name, so a container in a login is never a workload's.
    named = "" if cgroup.startswith("/user.slice/") else containers.get(container_of(cgroup), "")
    unit = unit_of(cgroup)
    if named in sections or not unit.endswith(".service"):
        return named if named in sections else ""
    return next((name for name, workload in sections.items() if workload.has_unit(unit)), "")


def _by_hand(host: Host, stopped: Dict[str, Workload], users: List[Task]) -> Dict[int, Member]:
    """The programs of `run --workload`, with their descendants. Any user can start one, so it counts only while
    neither the workload's service nor a trusted user's program runs."""
    claimed = claims.workloads(host).items() if stopped else ()
    found = {pid: Member(name, trusts(stopped[name], user)) for pid, (name, user) in claimed if name in stopped}
    trusted = {member.workload for member in found.values() if member.is_trusted}
    found = {pid: member for pid, member in found.items() if member.is_trusted or member.workload not in trusted}
    earlier = set()  # A parent starts before its child. A later process has only taken the parent's pid.
    for task in sorted(users, key=lambda task: (int(task.started), task.pid)) if found else ():
        if task.parent in found and task.parent in earlier:
            found.setdefault(task.pid, found[task.parent])
        earlier.add(task.pid)
    return found


def trusts(workload: Workload, user: int) -> bool:
    """Whether the user is root, or is in the workload's `users`."""
    if user == 0 or str(user) in workload.users:
        return True
    for name in workload.users:
        with contextlib.suppress(KeyError):
            if _uid(name) == user:
                return True
    return False


@functools.lru_cache(maxsize=None)
def _uid(name: str) -> int:
    """The keeper asks only once, since a directory server that hangs would stop it."""
    return pwd.getpwnam(name).pw_uid
