"""Where a guest will differ from what its owner asked for, or from what it was. Each warning is about one guest."""

from typing import Iterator

from tuned_epyc import units
from tuned_epyc.cpulist import union
from tuned_epyc.hypervisors import devices
from tuned_epyc.hypervisors.domain import Domain
from tuned_epyc.hypervisors.wishes import SEV_MODES
from tuned_epyc.planning.plan import Plan
from tuned_epyc.vm.guest import Guest


def about_retune(plan: Plan, old: Domain, guest: Guest, is_live: bool) -> Iterator[str]:
    """What changes for a guest of any hypervisor. `old` has the size of its huge pages."""
    topology, wishes = plan.topology, guest.wishes
    if old.default_pages and not plan.hugepages and not is_live:
        yield (
            f"<hugepages/> names no size, so {plan.settings.hugepage_size} is assumed. "
            "If the host's huge pages have another size, give it with --set hugepage_size=SIZE."
        )
    if old.page_bytes != guest.page_bytes:
        before, after = (units.exact_size(size or 4 * units.KIB) for size in (old.page_bytes, guest.page_bytes))
        yield f"the pages change from {before} to {after}." + f" To keep them, give --page-size {before}." * (
            wishes.sev != "snp"
        )
    if wishes.sev not in ("off", old.wishes.sev):
        change = f"converted to {wishes.sev}" + f" from {old.wishes.sev}" * (old.wishes.sev != "off")
        yield f"the guest is {change}, which its system must support. To leave it, give --sev {old.wishes.sev}."
    had_cores = all(len(cpus) == 1 for cpus in old.allowed) and len(topology.cores_in(old.cpus)) == len(old.allowed)
    if had_cores and len(old.allowed) > 1 and len(topology.cores_in(guest.cpus)) < len(guest.pins):
        yield "each vCPU had a core, and now two share one. To keep a core for each, give --threads 1."
    for address in (address for address in old.devices if not devices.find(topology, address)):
        yield f"the topology lacks the device {address}, so the guest was not placed near it."


def about_wishes(plan: Plan, guest: Guest, is_live: bool) -> Iterator[str]:
    """What a wish needs from the host."""
    wishes = guest.wishes
    if SEV_MODES.index(wishes.sev) > SEV_MODES.index(plan.settings.sev):
        yield f"the host needs sev = {wishes.sev} in the settings of epyc-kvm-host, and a reboot."
    if wishes.sev == "snp":
        yield "SEV-SNP memory cannot come from huge pages, so it is counted against ordinary memory."
    if wishes.sev == "snp" and len(plan.topology.nodes) > 1:
        yield (
            "SEV-SNP memory can be bound only from Linux 6.19, by a QEMU that supports it. "
            "Until then each page comes from the node of the thread that first touches it."
        )
    if wishes.realtime and not union(guest.allowed) <= plan.boot_cpus("nohz_full"):
        yield "the host's tick still interrupts these real-time vCPUs. Set guests = dedicated, and reboot."
    if wishes.page_size and not plan.hugepages and not is_live:
        yield f"the settings reserve no {units.exact_size(wishes.page_size)} huge pages. Set hugepages."


def about_cache(guest: Guest) -> Iterator[str]:
    """For libvirt and QEMU."""
    if not guest.whole_ccxs:
        fix = " A guest of whole CCXs sees that." if guest.wishes.dies and not guest.floating else ""
        yield f"the L3 is emulated, so the guest sees QEMU's size for it, usually 16 MiB, and not the true size.{fix}"
