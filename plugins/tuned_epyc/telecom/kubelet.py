"""A drop-in for the kubelet, with the options and feature gates of its version."""

import re
from typing import Any, Dict, List, Tuple

from tuned_epyc import cpulist
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.planning.plan import Plan
from tuned_epyc.telecom import yaml_text

DEFAULT_VERSION = "1.34"
L3_OPTION = "prefer-align-cpus-by-uncorecache"

# Each of these numbers is a minor version of Kubernetes 1.
L3_BETA = 34
_DROP_INS, _MANY_NODES, _NEW_OPTIONS = 30, 31, 32
_MOST_NODES = 8  # With more NUMA nodes the topology manager refuses to start, unless an option allows them.
_KUBE_MIB, _SYSTEM_MIB, _EVICTION_MIB = 1024, 1024, 100


def minor_version(text: str) -> int:
    match = re.fullmatch(r"(?:Kubernetes )?v?1\.([0-9]{1,3})(\.[0-9]+([-+].*)?)?", text.strip())
    if not match:
        fix = "Write what `kubelet --version` shows, or 1.34."
        raise UserError(f"{quoted(text)} is not a version of Kubernetes", fix)
    if int(match.group(1)) < _DROP_INS:
        raise UserError(f"Kubernetes {text} is too old", f"Use 1.{_DROP_INS} or later, whose kubelet reads drop-ins.")
    return int(match.group(1))


def check_fits(plan: Plan, workloads: List[str]) -> None:
    if not plan.isolated:
        raise UserError(f"{plan.profile} isolates no CPU, so none would be left for pods", "Use --profile lowlatency.")
    if workloads:
        problem = f"the kubelet ignores partitions, and would give pods the CPUs of {', '.join(workloads)}"
        raise UserError(problem, "Take the workloads out of the workloads file, and run them as Guaranteed pods.")


def drop_in(plan: Plan, minor: int) -> Tuple[str, Warnings]:
    if not plan.is_dynamic:
        problem = "a Kubernetes node needs isolation = dynamic, or pods would pile up or inherit the housekeeping CPUs"
        raise UserError(problem, "Set it for epyc-lowlatency, or try it with --set isolation=dynamic.")
    options = ["full-pcpus-only", *(["strict-cpu-reservation", L3_OPTION] if minor >= _NEW_OPTIONS else [])]
    data = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"CPUManagerPolicyAlphaOptions": True} if _NEW_OPTIONS <= minor < L3_BETA else {},
        "reservedSystemCPUs": cpulist.to_text(plan.housekeeping),
        "cpuManagerPolicy": "static",
        "cpuManagerPolicyOptions": dict.fromkeys(options, "true"),
        "topologyManagerPolicy": "restricted",
        "topologyManagerPolicyOptions": many_nodes(plan, minor),
        "memoryManagerPolicy": "Static",
        "kubeReserved": {"memory": f"{_KUBE_MIB}Mi"},
        "systemReserved": {"memory": f"{_SYSTEM_MIB}Mi"},
        "evictionHard": {"memory.available": f"{_EVICTION_MIB}Mi"},
        "reservedMemory": _reserved_memory(plan),
    }
    comments = [
        f"From epyc-tune, for Kubernetes 1.{minor}. Save it as 50-epyc.conf in the kubelet's --config-dir.",
        "reservedMemory must add up to the memory in kubeReserved, systemReserved and evictionHard.",
    ]
    old = f"Before Kubernetes 1.{_NEW_OPTIONS}, a pod's cores may span CCXs, and shared pods use housekeeping CPUs too."
    return yaml_text.document(comments, data), Warnings(old if minor < _NEW_OPTIONS else None)


def many_nodes(plan: Plan, minor: int) -> Dict[str, str]:
    count = len(plan.topology.nodes)
    if count > _MOST_NODES and minor < _MANY_NODES:
        problem = f"the topology manager of Kubernetes 1.{minor} takes {_MOST_NODES} NUMA nodes, and there are {count}"
        raise UserError(problem, f"Use 1.{_MANY_NODES} or later, or set fewer nodes in the firmware.")
    return {"max-allowable-numa-nodes": str(count)} if count > _MOST_NODES else {}


def _reserved_memory(plan: Plan) -> List[Dict[str, Any]]:
    """The system allocates near its CPUs, so the nodes that have housekeeping CPUs share the reservation."""
    with_memory = [node for node in plan.topology.nodes if node.id is not None and node.memory != 0]
    nodes = [node for node in with_memory if node.cpus & plan.housekeeping] or with_memory[:1]
    each, extra = divmod(_KUBE_MIB + _SYSTEM_MIB + _EVICTION_MIB, len(nodes))
    return [{"numaNode": n.id, "limits": {"memory": f"{each + (index < extra)}Mi"}} for index, n in enumerate(nodes)]
