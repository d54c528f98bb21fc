"""The plan: a pure function of a machine, a profile and its settings."""

import contextlib
import functools
from typing import Iterator, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet, to_text, union
from tuned_epyc.errors import UserError, Warnings, one_line
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import boot_args, hugepages, kernel_args, patterns, split, values
from tuned_epyc.planning.hugepages import Reservation
from tuned_epyc.planning.settings import CPU_KEYS, Entry, Isolation, Settings, build, read_entry, spelled_out
from tuned_epyc.planning.warnings import about_plan

# The boot arguments hold a list of CPUs up to five times, and must still fit.
_LONGEST_LIST = boot_args.SOFT_LIMIT // 5


class Plan(NamedTuple):
    profile: str  # The full name, such as epyc-hpc.
    topology: Topology  # With ccx_map applied.
    settings: Settings
    housekeeping: CpuSet  # Every online CPU is in either housekeeping or isolated.
    isolated: CpuSet
    hugepages: Optional[Reservation]
    boot_args: Tuple[str, ...]
    reasons: Tuple[str, ...]
    warnings: Warnings

    @property
    def reserved(self) -> CpuSet:
        """The CPUs that guests and jobs must leave to the host. Empty when the plan isolates nothing."""
        return self.housekeeping if self.isolated else NO_CPUS

    @property
    def is_dynamic(self) -> bool:
        """Whether cpusets keep the system off the isolated CPUs, and each workload has a partition."""
        return self.settings.isolation == Isolation.DYNAMIC and bool(self.isolated)

    def once_booted(self) -> "Plan":
        """The plan without the CPUs that its boot arguments take offline, for pins that are used after a reboot."""
        if not kernel_args.disable_smt(self.boot_args):
            return self
        topology = self.topology.without_siblings()
        online = topology.online
        return self._replace(
            topology=topology, housekeeping=self.housekeeping & online, isolated=self.isolated & online
        )

    def boot_cpus(self, name: str, flag: str = "") -> CpuSet:
        """The CPUs listed in the boot argument `name`. If `flag` is given, the argument must have that flag."""
        for argument in self.boot_args:
            words = argument.partition("=")[2].split(",")
            if kernel_args.name(argument) == name and (not flag or flag in words):
                return cpulist.parse(",".join(word for word in words if word[:1].isdigit()))
        return NO_CPUS


def from_entries(topology: Topology, profile: str, written: Sequence[Entry]) -> Plan:
    """The plan for settings as a user wrote them. A refusal names the line."""
    entries = [spelled_out(entry, topology.present) for entry in written]
    for entry in entries:
        try:
            read_entry(profile, entry)
        except UserError as error:
            raise _with_working_line(topology, profile, entry, error) from None
    plan = make(topology, profile, build(profile, entries), entries)
    return plan._replace(
        warnings=Warnings(plan.warnings, _about_empty_list(plan, entries), _about_irq_keep(plan, entries))
    )


def _about_empty_list(plan: Plan, entries: Sequence[Entry]) -> Iterator[str]:
    """Other profiles refuse an empty isolated_cores, and a template's unset variable often leaves one."""
    if any(entry.key == "housekeeping" and entry.text for entry in entries):
        return
    for entry in entries:
        if entry.key == "isolated_cores" and not entry.text:
            result = f"CPUs {to_text(plan.isolated)} are" if plan.isolated else "nothing is"
            yield f"{entry.place}: isolated_cores is empty, so by default {result} isolated. Name CPUs, or take it out."


def _about_irq_keep(plan: Plan, entries: Sequence[Entry]) -> Iterator[str]:
    """Earlier releases accepted these patterns, and a refusal could leave a host untuned at its next boot."""
    for entry in (entry for entry in entries if entry.key == "irq_keep" and entry.text):
        try:
            patterns.check_irqs(plan.settings.irq_keep, entry.is_cut)
        except UserError as error:
            yield f"{entry.place}: irq_keep: {one_line(error)}"


def make(topology: Topology, profile: str, settings: Settings, entries: Sequence[Entry] = ()) -> Plan:
    """`entries` are the lines that the settings came from, for messages."""
    blame, lists = functools.partial(_blame, topology, profile, entries), ("isolated_cores", "housekeeping")
    with blame("isolation"):
        if settings.isolation == Isolation.DYNAMIC and topology.cgroup_v1:
            fix = "Boot with systemd.unified_cgroup_hierarchy=1 first, or keep isolation = boot."
            raise UserError("isolation = dynamic needs cgroup v2, and this machine runs cgroup v1", fix)
    with blame("ccx_map"):
        topology = split.with_ccx_map(topology, settings.ccx_map)
    with blame(*lists):
        chosen = split.divide(topology, profile, settings)
        housekeeping, isolated = split.at_next_boot(topology, settings, chosen)
    with blame("hugepages"):
        pages = hugepages.reserve(topology, settings.hugepages, settings.hugepage_size)
    with blame("boost_limit"):
        values.check_boost(settings.boost_limit, chosen.isolated)
    with blame(*lists):  # The additions are not to blame if the arguments are too long without them.
        boot_args.build(profile, settings._replace(boot_args_add=()), housekeeping, isolated, pages)
    with blame("boot_args_add"):
        arguments, about_arguments = boot_args.build(profile, settings, housekeeping, isolated, pages)
    about_pages = hugepages.warnings(topology, pages)
    warnings = Warnings(about_plan(topology, profile, settings, chosen), about_pages, about_arguments)
    reasons = chosen.reasons + tuple(split.near_nics(topology, settings, chosen))
    if not generations.is_epyc(topology.processor):
        reasons += ("This processor is not known to be an EPYC; each L3 cache counts as a CCX.",)
    return Plan(profile, topology, settings, chosen.housekeeping, chosen.isolated, pages, arguments, reasons, warnings)


@contextlib.contextmanager
def _blame(topology: Topology, profile: str, entries: Sequence[Entry], *keys: str) -> Iterator[None]:
    """Adds to a refusal the place of the first of the keys that is set. If none is, the machine is the cause."""
    try:
        yield
    except UserError as error:
        entry = next((entry for key in keys for entry in entries if entry.key == key and entry.text), None)
        if entry is None:
            raise
        raise _with_working_line(topology, profile, entry, error.at(entry.place)) from None


def _with_working_line(topology: Topology, profile: str, entry: Entry, error: UserError) -> UserError:
    if entry.key not in CPU_KEYS:
        return error
    return UserError(error.problem, f"{error.fix} This would work: {_working_line(topology, profile, entry)}")


def _working_line(topology: Topology, profile: str, entry: Entry) -> str:
    """The line that works and is nearest to what was written: the default housekeeping CPUs, and the user's."""
    if entry.key == "ccx_map":
        return "ccx_map = " + "; ".join(map(to_text, topology.ccxs))
    policies = split.workable_policies(topology, profile, Settings())
    if not policies:
        return "housekeeping = none"
    policy, kept = policies[0]
    online, written = topology.online, NO_CPUS
    with contextlib.suppress(UserError):
        written = cpulist.parse(entry.text)
    wanted = written if entry.key == "isolated_cores" or not written else online - written
    isolated = union(core for core in topology.cores if core & wanted) - kept
    if len(to_text(isolated)) > _LONGEST_LIST:
        isolated = NO_CPUS
    if entry.key == "isolated_cores":
        return f"isolated_cores = {to_text(isolated or online - kept)}"
    return f"housekeeping = {to_text(online - isolated) if isolated and written & online else policy}"
