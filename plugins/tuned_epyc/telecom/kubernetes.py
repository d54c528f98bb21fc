"""The plan for a Kubernetes node of some version: a drop-in for the kubelet, or OpenShift's PerformanceProfile."""

import json
import re
from typing import Any, Dict, Iterator, List, Tuple

from tuned_epyc import cpulist
from tuned_epyc.errors import UserError, Warnings, quoted
from tuned_epyc.planning import settings
from tuned_epyc.planning.plan import Plan

DEFAULT_VERSION = "1.34"
_L3_OPTION = "prefer-align-cpus-by-uncorecache"

# Each of these numbers is a minor version of Kubernetes 1.
_DROP_INS, _MANY_NODES, _NEW_OPTIONS, _L3_BETA = 30, 31, 32, 34
_MOST_NODES = 8  # With more NUMA nodes the topology manager refuses to start, unless an option allows them.
_KUBE_MIB, _SYSTEM_MIB, _EVICTION_MIB = 1024, 1024, 100

_POOL = "worker-cnf"
_WITHOUT_FIELD = (
    *("boost", "fair_server", "migration_cost_ns", "irq_keep", "trim_services", "guests", "sev", "boot_args_drop"),
    *("ccx_map", "boost_limit", "power_limit", "cache_aware", "preload_modules"),
)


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
    options = ["full-pcpus-only", *(["strict-cpu-reservation", _L3_OPTION] if minor >= _NEW_OPTIONS else [])]
    data = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"CPUManagerPolicyAlphaOptions": True} if _NEW_OPTIONS <= minor < _L3_BETA else {},
        "reservedSystemCPUs": cpulist.to_text(plan.housekeeping),
        "cpuManagerPolicy": "static",
        "cpuManagerPolicyOptions": dict.fromkeys(options, "true"),
        "topologyManagerPolicy": "restricted",
        "topologyManagerPolicyOptions": _many_nodes(plan, minor),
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
    return _yaml(comments, data), Warnings(old if minor < _NEW_OPTIONS else None)


def _many_nodes(plan: Plan, minor: int) -> Dict[str, str]:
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


def performance_profile(plan: Plan, minor: int) -> Tuple[str, Warnings]:
    """For an OpenShift cluster, whose Node Tuning Operator owns TuneD. Our package is not installed there."""
    chosen = plan.settings
    data = {
        "apiVersion": "performance.openshift.io/v2",
        "kind": "PerformanceProfile",
        "metadata": {"name": plan.profile, "annotations": {"kubeletconfig.experimental": _for_kubelet(plan, minor)}},
        "spec": {
            "nodeSelector": {f"node-role.kubernetes.io/{_POOL}": ""},
            "cpu": {
                "reserved": cpulist.to_text(plan.housekeeping),
                "isolated": cpulist.to_text(plan.isolated),
                "balanceIsolated": True,  # Otherwise the threads of shared pods pile up on one CPU.
            },
            "globallyDisableIrqLoadBalancing": True,
            "numa": {"topologyPolicy": "restricted"},
            "hugepages": _hugepages(plan),
            "net": _net(plan),
            "realTimeKernel": {"enabled": False},
            "workloadHints": {"realTime": True, "highPowerConsumption": chosen.idle == settings.Idle.POLL},
            "additionalKernelArgs": list(chosen.boot_args_add),
        },
    }
    comments = [f"From epyc-tune. Every node in the pool {_POOL} must have this machine's CPUs and memory."]
    return _yaml(comments, data), _about_profile(plan, minor)


def _for_kubelet(plan: Plan, minor: int) -> str:
    """These options have no field. strict-cpu-reservation is left out, as OpenShift's own pods use reserved CPUs."""
    options = ["full-pcpus-only", *([_L3_OPTION] if minor >= _L3_BETA else [])]
    found = {
        "cpuManagerPolicyOptions": dict.fromkeys(options, "true"),
        "topologyManagerPolicyOptions": _many_nodes(plan, minor),
    }
    return json.dumps({key: value for key, value in found.items() if value})


def _hugepages(plan: Plan) -> Dict[str, Any]:
    size, reserved = plan.settings.hugepage_size, plan.hugepages
    if reserved is None:
        return {}
    by_node = [{"size": size, "count": count, "node": node} for node, count in reserved.pages if count]
    pages = [{"size": size, "count": reserved.total}] if reserved.at_boot else by_node
    return {"defaultHugepagesSize": size, "pages": pages}


def _net(plan: Plan) -> Dict[str, Any]:
    """The operator can only give a NIC one queue for each reserved CPU, and with no devices it changes every NIC."""
    names = [name for nic in plan.settings.nic for name in _interfaces(plan, nic)]
    if plan.settings.nic_queues != "housekeeping" or not names:
        return {}
    return {"userLevelNetworking": True, "devices": [{"interfaceName": name} for name in names]}


def _interfaces(plan: Plan, nic: str) -> Tuple[str, ...]:
    device = plan.topology.device(nic)
    return device.names if device else () if ":" in nic else (nic,)


def _about_profile(plan: Plan, minor: int) -> Warnings:
    chosen, default = plan.settings, settings.build(plan.profile)
    lost = [key for key in _WITHOUT_FIELD if getattr(chosen, key) != getattr(default, key)]
    lost += ["idle"] if chosen.idle == settings.Idle.DEFAULT else []
    has_net = _net(plan) and all(_interfaces(plan, nic) for nic in chosen.nic)
    lost += ["nic_queues"] if chosen.nic_queues != "default" and not has_net else []
    found = [f"A PerformanceProfile cannot express this value of {key}, so it is left out." for key in lost]
    old = f"Before Kubernetes 1.{_L3_BETA}, OpenShift does not keep a pod's cores in one CCX."
    return Warnings(found, old if minor < _L3_BETA else None)


def _yaml(comments: List[str], data: Dict[str, Any]) -> str:
    """The system's Python may have no library for YAML. Each string is quoted, so none changes its type."""
    return "\n".join([*(f"# {comment}" for comment in comments), *_yaml_lines(data, "")])


def _yaml_lines(data: Dict[str, Any], indent: str) -> Iterator[str]:
    """Leaves out a key whose value is None, or an empty mapping or list."""
    for key, value in data.items():
        if isinstance(value, dict):
            yield from [f"{indent}{key}:", *_yaml_lines(value, indent + "  ")] if value else []
        elif isinstance(value, list):
            yield from [f"{indent}{key}:", *(f"{indent}  - {json.dumps(item)}" for item in value)] if value else []
        elif value is not None:
            yield f"{indent}{key}: {json.dumps(value)}"
