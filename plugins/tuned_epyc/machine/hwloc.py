"""Asks lstopo for the topology of this machine, a capture, a sysfs snapshot or a synthetic description."""

import glob
import os
import re
from typing import List, Optional
from xml.etree.ElementTree import ParseError

from tuned_epyc import cpulist, files, process, units
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.machine import generations, hwloc_xml, what_if
from tuned_epyc.machine.model import Topology

LIMIT_MB = 64

# Disable hwloc's x86 backend, which would run on every CPU in turn, isolated ones included.
# Disable the GPU backends too: they would load GPU libraries into a root process.
_ENVIRONMENT = {"HWLOC_COMPONENTS": "-x86,-gl,-opencl,-cuda,-nvml,-rsmi,-levelzero"}
# Disallowed CPUs are included so that the caller's cpuset cannot shrink the plan.
_EXPORT = ["--of", "xml", "--disallowed", "--whole-io", "--no-icaches", "--ignore", "L1Cache", "--ignore", "L2Cache"]
# Our own addition to a synthetic description, for which hwloc has no syntax.
_PROCESSOR = re.compile(r"(?<!\S)processor=(\S*)")
_CAPTURE = "Capture the machine again with `lstopo-no-graphics --disallowed --whole-io machine.xml`."
# hwloc frames a serious warning in asterisks, and ends it with advice that is meant for its own users.
_FRAMED = re.compile(r"^\*{4,}\n(.*?)^\*{4,}$", re.MULTILINE | re.DOTALL)
_ADVICE = re.compile(r"The following FAQ entry.*|Please check that your input.*")
# lstopo says these of every snapshot, and of a description with no NUMA level. They say nothing about the machine.
_HARMLESS = re.compile("HWLOC_COMPONENTS|^Inserting a NUMA level")


def load(source: Optional[str] = None) -> Topology:
    """Reads this machine if `source` is None."""
    if source is not None and is_description(source) and what_if.is_in_words(source):
        return what_if.described(source)
    topology = _from_result(run(source), source or "this machine")
    if source is None:
        return with_live_facts(topology, "/")
    named = [] if os.path.exists(source) else _PROCESSOR.findall(source)
    return topology._replace(processor=generations.processor_named(named[-1])) if named else topology


def from_capture(data: bytes, name: str) -> Topology:
    return _from_result(run_on_capture(data, name), name)


def _from_result(result: process.Result, name: str) -> Topology:
    return from_export(result.out, name)._replace(complaints=warnings_in(result.err))


def warnings_in(stderr: str) -> Warnings:
    """What lstopo says when it ignores part of a machine and goes on, with one line for each warning."""
    lines = _FRAMED.sub(lambda frame: _one_line(frame.group(1)), stderr).splitlines()
    return Warnings(line.strip() for line in lines if line.strip() and not _HARMLESS.search(line))


def _one_line(framed: str) -> str:
    return _ADVICE.sub("", " ".join(re.sub(r"(?m)^\*", "", framed).split()))


def from_export(xml: str, name: str) -> Topology:
    try:
        topology = hwloc_xml.parse(xml)
    except (ParseError, KeyError, IndexError, ValueError) as error:
        raise UserError(f"the topology of {name} is damaged ({error!r})", _CAPTURE) from None
    if not topology.cores:
        raise UserError(f"the topology of {name} has no CPUs", _CAPTURE)
    return topology


def with_live_facts(topology: Topology, root: str) -> Topology:
    """Adds the IRQ count and the cgroup version. Planning warns about both, and hwloc reports neither."""
    cgroups = os.path.join(root, "sys/fs/cgroup")
    cgroup_v1 = os.path.isdir(cgroups + "/systemd") and not os.path.exists(cgroups + "/cgroup.controllers")
    return topology._replace(irqs=movable_irqs(root), cgroup_v1=cgroup_v1)


def is_file(source: str) -> bool:
    """Unlike os.path.isfile, this also accepts a pipe, such as /dev/stdin."""
    return os.path.exists(source) and not os.path.isdir(source)


def is_description(source: str) -> bool:
    return not os.path.exists(source)


def read_file(path: str) -> bytes:
    return files.read_limited(path, "topology file", LIMIT_MB)


def run(source: Optional[str] = None) -> process.Result:
    """lstopo's XML and stderr for the source. Captures go through it too, so that the parser sees one XML version."""
    if source is None:
        # Ranking CPUs reads ACPI CPPC registers, which interrupts each CPU. hwloc before 2.8 lacks the flag.
        result = _lstopo(["--flags", "no_cpukinds"])
        result = _lstopo([]) if result.status else result
    elif is_file(source):
        return run_on_capture(read_file(source), source)
    else:
        result = _lstopo(_input_options(source))
    if result.status:
        fix = "Give hwloc XML, a sysfs snapshot folder, or a description such as 'pack:2 l3:4 core:8 pu:2'."
        what = "this machine" if source is None else quoted(source)
        cause = result.err.partition("\n")[0] or f"lstopo exited with status {result.status}"
        raise UserError(f"hwloc cannot read {what}: {cause}", fix if source else "Reinstall hwloc.")
    return result


def run_on_capture(data: bytes, name: str) -> process.Result:
    # Without its optional plugin for libxml2, hwloc cannot read Windows' line ends.
    result = _lstopo(["--if", "xml", "--input", "/dev/stdin"], data.decode("utf-8-sig", "replace").replace("\r", ""))
    if not result.status:
        return result
    if re.search(rb'<topology version="[3-9]', data[:1000]):
        fix = "Install hwloc 2.10 or later, or capture with `lstopo-no-graphics --export-xml-flags v2 machine.xml`."
        raise UserError(f"{name} is in hwloc's XML format 3, which the installed hwloc cannot read", fix)
    if b"<topology" in data[:1000] and b"</topology>" not in data[-1000:]:
        raise UserError(f"{name} is cut off", _CAPTURE)
    raise UserError(f"{name} is {'not valid hwloc XML' if data else 'empty'}", _CAPTURE)


def _input_options(source: str) -> List[str]:
    if os.path.isdir(source):
        if not os.path.isdir(os.path.join(source, "sys/devices/system/cpu")):
            fix = "Name the folder that holds sys/ and proc/, as hwloc-gather-topology makes it."
            raise UserError(f"the folder {source} is not a sysfs snapshot", fix)
        return ["--if", "fsroot", "--input", os.path.abspath(source)]
    if re.fullmatch(r"(?i)\s*([0-9] ?x ?|[12] (?=[0-9]{4}))?(epyc ?)?[0-9][0-9a-z]*\s*", source):
        problem = f"{quoted(source)} is no file, and a processor's model does not describe a machine"
        raise UserError(problem, f"Give its shape, as in --topology '{what_if.EXAMPLE}' for two EPYC 9654.")
    if not re.search(r":\s*[0-9]|^[0-9 ]+$", source):
        raise UserError(f"the topology file {source} does not exist", "Check the path. " + _CAPTURE)
    source = _PROCESSOR.sub("", source).strip()
    _check_synthetic_size(source)
    # hwloc before 2.8 rejects units such as GiB, so convert sizes to bytes.
    in_bytes = re.sub(r"(?i)(?<=[a-z]=)[0-9]+[kmgt]ib", lambda size: str(units.parse_size(size.group())), source)
    return ["--if", "synthetic", "--input", in_bytes]


def _check_synthetic_size(description: str) -> None:
    """Refuses a description with too many CPUs before hwloc spends minutes, or all memory, on building it."""
    cpus = 1
    for arity in re.findall(r"(?:^|[:\s])([0-9]{1,20})", re.sub(r"\([^)]*\)", "", description)):
        cpus *= int(arity)
    if cpus - 1 > cpulist.MAX_CPU:
        raise cpulist.too_high(str(cpus - 1))


def _lstopo(options: List[str], capture: str = "") -> process.Result:
    """`options` go before _EXPORT, because --flags would undo an earlier --disallowed."""
    result = process.run(["lstopo-no-graphics", *options, *_EXPORT], _ENVIRONMENT, stdin=capture)
    if result.status == process.NOT_FOUND:
        fix = "Install hwloc: `apt install hwloc-nox`, `dnf install hwloc` or `zypper install hwloc`."
        raise UserError("hwloc's lstopo-no-graphics is not on the PATH", fix)
    return result


def movable_irqs(root: str) -> int:
    """NVMe queues are left out: the kernel spreads them over all CPUs, so they do not crowd housekeeping."""
    folders = glob.glob(os.path.join(root, "sys/bus/pci/devices/*/msi_irqs"))
    nvme = [folder for folder in folders if os.path.isdir(os.path.join(os.path.dirname(folder), "nvme"))]
    return sum(len(glob.glob(folder + "/*")) for folder in folders if folder not in nvme)
