"""The names of root's podman and Docker containers. No runtime is asked, since one that hangs would stop the keeper."""

import json
import re
from typing import Dict, Iterable, List

from tuned_epyc.errors import FAULTS
from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.keeper.tracking import Process
from tuned_epyc.owners.threads import container_of


def names(host: Host, processes: List[Process], known: Dict[str, str]) -> Dict[str, str]:
    """From the id of each running container to its name. `known` is the last result."""
    ids = {container_of(process.cgroup) for process in processes if not process.cgroup.startswith("/user.slice/")} - {
        ""
    }
    found = {key: name for key, name in known.items() if key in ids}
    if ids - set(found):
        found.update(_of_podman(host, processes))
        found.update(_of_docker(host, ids - set(found)))
    return {key: name for key, name in found.items() if key in ids}


def of_conmon(host: Host, pid: int) -> Dict[str, str]:
    """podman gives each container's monitor, conmon, the id and the name."""
    match = re.search(r"\0-c\0([0-9a-f]{64})\0(?:[^\0]*\0)*?-n\0([^\0]+)", host.get(f"/proc/{pid}/cmdline") or "")
    return {match[1]: match[2]} if match else {}


def _of_podman(host: Host, processes: List[Process]) -> Dict[str, str]:
    """Anybody can call a program conmon, so only root's count, and none inside a container."""
    found = {}
    for leader, cgroup, _ in processes:
        if leader.name == "conmon" and not container_of(cgroup) and tasks.user(host, leader.pid) == 0:
            found.update(of_conmon(host, leader.pid))
    return found


def _of_docker(host: Host, ids: Iterable[str]) -> Dict[str, str]:
    folder = _field(host, "/etc/docker/daemon.json", "data-root") or "/var/lib/docker"
    found = {key: _field(host, f"{folder}/containers/{key}/config.v2.json", "Name").lstrip("/") for key in ids}
    return {key: name for key, name in found.items() if name}


def _field(host: Host, path: str, name: str) -> str:
    try:
        return str(json.loads(host.read(path))[name])
    except (*FAULTS, TypeError):
        return ""
