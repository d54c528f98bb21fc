"""Turns real-time throttling off while a workload or a guest asks for real time.

The kernel otherwise stops a FIFO task that never sleeps for 50 ms in each second. Linux 6.12 ended that, except in a
kernel built with RT_GROUP_SCHED, so the release does not tell. The sysctl is global, so other hosts keep the default.
"""

import re
from typing import List

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.hypervisors import stored
from tuned_epyc.message import say
from tuned_epyc.planning import profiles
from tuned_epyc.reconciler.knobs import Context, FileKnob, Statement, Want

RUNTIME = "/proc/sys/kernel/sched_rt_runtime_us"

_UNLIMITED = "-1"
# libvirt's files of defined and of running guests. Asking libvirt could hang, since it may start after the unit.
_DOMAINS = (stored.LIBVIRT + "/*.xml", stored.LIBVIRT_RUNNING + "/*.xml")
_REAL_TIME_VCPU = re.compile(r"<vcpusched[^>]*scheduler=.(fifo|rr)")  # Our udev rule has this pattern too.


def state(context: Context) -> List[Statement]:
    host, knob = context.host, FileKnob(RUNTIME)
    actual = knob.read(host)
    if actual is None:
        return []
    if context.plan.profile == profiles.LOWLATENCY:
        # TuneD sets the sysctl here. After a switch from another profile of ours, our original must not overwrite it.
        is_needed = is_wanted = context.is_ours(knob, actual)
    else:
        is_hypervisor = context.plan.profile == profiles.KVM_HOST
        is_needed = _has_named_thread(context) or (is_hypervisor and _runs_guest(context))
        is_wanted = is_needed or (is_hypervisor and _defines_guest(host))
    want = Want(knob, actual, actual == _UNLIMITED, [_UNLIMITED])
    statement = Statement("sched.rt_throttling", say("no real-time throttling"), [want], strict=is_needed)
    return [statement] if is_wanted else []


def _has_named_thread(context: Context) -> bool:
    """A named thread gets its priority from the workloads file, or from its own program."""
    workloads = [placed for placed in context.workloads.ready if placed.threads]
    if any(named.priority for placed in workloads for named in placed.workload.threads):
        return True
    return any(each.task.priority and each.role(placed) for placed in workloads for each in context.seen.of(placed))


def _runs_guest(context: Context) -> bool:
    """Finds a real-time thread in any QEMU, whoever started it. Proxmox names that program kvm."""
    host = context.host
    guests = [task for task in context.seen.processes or tasks.processes(host) if re.match(r"qemu|kvm$", task.name)]
    threads = (tasks.read(host, pid, tid) for pid, tid in tasks.user_threads(host, guests))
    return any(thread and thread.priority for thread in threads)


def _defines_guest(host: Host) -> bool:
    return any(_REAL_TIME_VCPU.search(host.get(path) or "") for pattern in _DOMAINS for path in host.glob(pattern))
