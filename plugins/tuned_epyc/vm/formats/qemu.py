"""A shell script that starts QEMU for a guest, and pins its vCPU threads."""

import shlex
from typing import Iterator, List, Optional, Tuple

from tuned_epyc import cpulist, units
from tuned_epyc.hypervisors import devices
from tuned_epyc.machine import generations
from tuned_epyc.vm.formats.interface import Hypervisor, Result
from tuned_epyc.vm.guest import Guest
from tuned_epyc.vm.sev import Launch

_SCRIPT = """#!/bin/sh
# Starts the guest in the background. Give its disks, network and display as arguments.
set -eu
pidfile=$(mktemp)
# epyc-kvm-host confines login shells to the housekeeping CPUs, so start QEMU in machine.slice, which is not confined.
systemd-run --quiet --scope --slice=machine.slice {taskset}qemu-system-x86_64 \\
{options}
  -daemonize -pidfile "$pidfile" "$@"
pid=$(cat "$pidfile")
pin() {{
  thread=$(grep -l "^CPU $1/" /proc/"$pid"/task/*/comm | cut -d/ -f5)
  taskset -pc "$2" "$thread" >/dev/null{realtime}
}}
{pins}{unthrottle}
echo "$pid"
"""

_UNTHROTTLE = """
# Under epyc-kvm-host this turns real-time throttling off, now that the host has a real-time guest.
epyc-tune apply --unattended >&2 || true"""

_Options = Iterator[Tuple[str, str]]


class Qemu(Hypervisor):
    suffix = ".sh"
    file_mode = 0o755
    needs_launch = True

    def documents(self, result: Result) -> List[str]:
        amd = generations.is_amd(result.plan.topology.processor)
        return [script(guest, amd, result.launches.get(guest.wishes.sev)) for guest in result.guests]


def script(guest: Guest, amd: bool, launch: Optional[Launch]) -> str:
    options = [*_machine(guest, amd, launch), *_memory(guest), *_devices(guest)]
    return _SCRIPT.format(
        taskset=f"taskset -c {cpulist.to_text(guest.emulator)} " if guest.emulator else "",
        realtime='\n  chrt -f -p 1 "$thread"' if guest.wishes.realtime else "",
        unthrottle=_UNTHROTTLE if guest.wishes.realtime else "",
        options="\n".join(f"  {option} {shlex.quote(value)} \\" for option, value in options),
        pins="\n".join(f"pin {vcpu} {cpulist.to_text(cpus)}" for vcpu, cpus in enumerate(guest.allowed)),
    )


def _machine(guest: Guest, amd: bool, launch: Optional[Launch]) -> _Options:
    machine = ["q35", "mem-merge=off"]
    machine += ["memory-backend=cell0"] if len(guest.cells) == 1 else []
    machine += ["confidential-guest-support=sev"] if launch else []
    cache = "host-cache-info=on" if guest.whole_ccxs else "l3-cache=on"
    pmu = ",pmu=off" if guest.wishes.realtime else ""
    hints = "" if guest.floating else ",kvm-hint-dedicated=on,kvm-poll-control=on"
    yield "-name", f"guest={guest.name.replace(',', ',,')},debug-threads=on"
    yield "-machine", ",".join(machine)
    yield "-accel", "kvm,kernel-irqchip=split" if guest.shape.needs_x2apic else "kvm"
    yield "-cpu", f"host,{'topoext=on,' if amd else ''}host-phys-bits=on,{cache}{pmu}{hints}"
    yield "-smp", ",".join([str(len(guest.pins)), *(f"{key}={n}" for key, n in guest.shape._asdict().items())])
    if launch:
        bits = f"cbitpos={launch.cbitpos},reduced-phys-bits={launch.reduced_phys_bits}"
        yield "-object", f"{launch.kind}-guest,id=sev,{bits},policy={launch.policy}"


def _memory(guest: Guest) -> _Options:
    yield "-m", f"{guest.memory // units.MIB}M"
    if guest.wishes.realtime:
        yield "-overcommit", "mem-lock=on"
    backend = "memory-backend-ram"
    if guest.page_bytes:
        backend = f"memory-backend-memfd,hugetlb=on,hugetlbsize={units.exact_size(guest.page_bytes)},prealloc=on"
    for number, cell in enumerate(guest.cells):
        size = f"{cell.memory // units.MIB}M"
        yield "-object", f"{backend},id=cell{number},size={size},host-nodes={cell.node},policy=bind"
    cells = list(enumerate(guest.cells)) if len(guest.cells) > 1 else []
    for number, cell in cells:
        yield "-numa", f"node,nodeid={number},cpus={cpulist.to_text(cell.vcpus)},memdev=cell{number}"
    for number, cell in cells:
        for other, distance in enumerate(cell.distances):
            if other != number:
                yield "-numa", f"dist,src={number},dst={other},val={distance}"


def _devices(guest: Guest) -> _Options:
    if guest.shape.needs_x2apic:
        yield "-device", "intel-iommu,intremap=on,eim=on" + (",caching-mode=on" if guest.devices else "")
    homes = guest.device_cells if len(set(guest.device_cells.values())) > 1 else {}
    lowest = 256
    for cell in sorted(set(homes.values())):
        cards = devices.cards([address for address in homes if homes[address] == cell])
        lowest -= 1 + len(cards)  # The expander bus takes a number, and so does each root port below it.
        yield "-device", f"pxb-pcie,id=expander{cell},bus=pcie.0,bus_nr={lowest},numa_node={cell}"
        for port, card in enumerate(cards, lowest + 1):
            yield "-device", f"pcie-root-port,id=port{port},bus=expander{cell},chassis={port}"
            for function, address in card.items():
                yield "-device", f"vfio-pci,host={address},bus=port{port},addr=0.{function},multifunction=on"
    for device in (device for device in guest.devices if device.address not in homes):
        yield "-device", f"vfio-pci,host={device.address}"
