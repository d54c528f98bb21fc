"""The plan: a pure function of a machine, a profile and its settings."""

from typing import Iterator, NamedTuple, Optional, Sequence, Tuple

from tuned_epyc import cpulist
from tuned_epyc.cpulist import NO_CPUS, CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.machine import generations
from tuned_epyc.machine.model import Topology
from tuned_epyc.planning import boot_args, cautions, hugepages, kernel_args, limits, split
from tuned_epyc.planning.hugepages import Reservation
from tuned_epyc.planning.refusals import Blame
from tuned_epyc.planning.settings import Entry, Settings, build, read_entry, spelled_out


class Plan(NamedTuple):
    profile: str  # The full name, such as epyc-hpc.
    topology: Topology  # With ccx_map applied.
    settings: Settings
    housekeeping: CpuSet  # Every online CPU is in either housekeeping or isolated.
    isolated: CpuSet
    hugepages: Optional[Reservation]
    boot_args: Tuple[str, ...]
    reasons: Tuple[str, ...]
    warnings: Tuple[str, ...]

    @property
    def reserved(self) -> CpuSet:
        """The CPUs that guests and jobs must leave to the host. Empty when the plan isolates nothing."""
        return self.housekeeping if self.isolated else NO_CPUS

    @property
    def is_dynamic(self) -> bool:
        """Whether cpusets keep the system off the isolated CPUs, and each workload has a partition."""
        return self.settings.isolation == "dynamic" and bool(self.isolated)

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
    blame = Blame(topology, profile, entries)
    for entry in entries:
        try:
            read_entry(profile, entry)
        except UserError as error:
            raise blame.with_value(entry, error) from None
    plan = make(topology, profile, build(profile, entries), entries)
    return plan._replace(warnings=plan.warnings + tuple(_about_empty_list(plan, entries)))


def _about_empty_list(plan: Plan, entries: Sequence[Entry]) -> Iterator[str]:
    """Other profiles refuse an empty isolated_cores, and a template's unset variable often leaves one."""
    if any(entry.key == "housekeeping" and entry.text for entry in entries):
        return
    for entry in entries:
        if entry.key == "isolated_cores" and not entry.text:
            result = f"CPUs {cpulist.to_text(plan.isolated)} are" if plan.isolated else "nothing is"
            yield f"{entry.place}: isolated_cores is empty, so by default {result} isolated. Name CPUs, or take it out."


def make(topology: Topology, profile: str, settings: Settings, entries: Sequence[Entry] = ()) -> Plan:
    """`entries` are the lines that the settings came from, for messages."""
    blame, lists = Blame(topology, profile, entries), ("isolated_cores", "housekeeping")
    with blame.on("isolation"):
        if settings.isolation == "dynamic" and topology.cgroup_v1:
            fix = "Boot with systemd.unified_cgroup_hierarchy=1 first, or keep isolation = boot."
            raise UserError("isolation = dynamic needs cgroup v2, and this machine runs cgroup v1", fix)
    with blame.on("ccx_map"):
        topology = split.with_ccx_map(topology, settings.ccx_map)
    with blame.on(*lists):
        chosen = split.divide(topology, profile, settings)
        housekeeping, isolated = split.at_next_boot(topology, settings, chosen)
    with blame.on("hugepages"):
        pages = hugepages.reserve(topology, settings.hugepages, settings.hugepage_size)
    with blame.on("boost_limit"):
        limits.check(settings.boost_limit, chosen.isolated)
    with blame.on(*lists):  # The additions are not to blame if the arguments are too long without them.
        boot_args.build(profile, settings._replace(boot_args_add=()), housekeeping, isolated, pages)
    with blame.on("boot_args_add"):
        arguments, about_arguments = boot_args.build(profile, settings, housekeeping, isolated, pages)
    warnings = cautions.warnings(topology, profile, settings, chosen) + hugepages.warnings(topology, pages)
    reasons = chosen.reasons + tuple(split.near_nics(topology, settings, chosen))
    if not generations.is_epyc(topology.processor):
        reasons += ("This processor is not known to be an EPYC; each L3 cache counts as a CCX.",)
    return Plan(
        profile=profile,
        topology=topology,
        settings=settings,
        housekeeping=chosen.housekeeping,
        isolated=chosen.isolated,
        hugepages=pages,
        boot_args=arguments,
        reasons=reasons,
        warnings=tuple(warnings + about_arguments),
    )
