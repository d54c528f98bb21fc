"""A PerformanceProfile, for a cluster whose Node Tuning Operator owns TuneD. Our package is not installed there."""

import json
from typing import Any, Dict, Tuple

from tuned_epyc import cpulist
from tuned_epyc.errors import Warnings
from tuned_epyc.planning import settings
from tuned_epyc.planning.plan import Plan
from tuned_epyc.telecom import kubelet, yaml_text

_POOL = "worker-cnf"
_WITHOUT_FIELD = (
    *("boost", "fair_server", "migration_cost_ns", "irq_keep", "trim_services", "guests", "sev", "boot_args_drop"),
    *("ccx_map", "boost_limit", "power_limit", "cache_aware"),
)


def profile(plan: Plan, minor: int) -> Tuple[str, Warnings]:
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
    return yaml_text.document(comments, data), _warnings(plan, minor)


def _for_kubelet(plan: Plan, minor: int) -> str:
    """These options have no field. strict-cpu-reservation is left out, as OpenShift's own pods use reserved CPUs."""
    options = ["full-pcpus-only", *([kubelet.L3_OPTION] if minor >= kubelet.L3_BETA else [])]
    found = {
        "cpuManagerPolicyOptions": dict.fromkeys(options, "true"),
        "topologyManagerPolicyOptions": kubelet.many_nodes(plan, minor),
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


def _warnings(plan: Plan, minor: int) -> Warnings:
    chosen, default = plan.settings, settings.build(plan.profile)
    lost = [key for key in _WITHOUT_FIELD if getattr(chosen, key) != getattr(default, key)]
    lost += ["idle"] if chosen.idle == settings.Idle.DEFAULT else []
    has_net = _net(plan) and all(_interfaces(plan, nic) for nic in chosen.nic)
    lost += ["nic_queues"] if chosen.nic_queues != "default" and not has_net else []
    found = [f"A PerformanceProfile cannot express this value of {key}, so it is left out." for key in lost]
    old = f"Before Kubernetes 1.{kubelet.L3_BETA}, OpenShift does not keep a pod's cores in one CCX."
    return Warnings(found, old if minor < kubelet.L3_BETA else None)
