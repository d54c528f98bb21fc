"""Each core's boost limit and each socket's power limit, through HSMP.

The fabric's P-state and the xGMI width are not set, because their originals cannot be read safely. Firmware that does
not know the "get" flag of Linux 7.3 could take the question as an order.
"""

from typing import List, Optional

from tuned_epyc.bridge import limits_driver
from tuned_epyc.cpulist import CpuSet
from tuned_epyc.errors import UserError
from tuned_epyc.host import apic, hsmp
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.message import Name, as_names, say
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want


class BoostKnob(Knob):
    """The arguments are the socket and the APIC id of one of the core's threads. The value is in MHz."""

    kind = "boost-limit"

    def __str__(self) -> str:
        return say("the boost limit of APIC id {}", int(self.arguments[1]))

    def read(self, host: Host) -> Optional[str]:
        socket, apic_id = map(int, self.arguments)
        return str(hsmp.send(host, socket, hsmp.BOOST_LIMIT, apic_id)[0])

    def write(self, host: Host, value: str) -> None:
        socket, apic_id = map(int, self.arguments)
        hsmp.send(host, socket, hsmp.SET_BOOST_LIMIT, apic_id << 16 | int(value))

    def show(self, value: str) -> str:
        return say("{} MHz", Name(value))


class PowerKnob(Knob):
    """The argument is the socket. The value is in mW."""

    kind = "power-limit"

    def __str__(self) -> str:
        return say("the power limit of socket {}", int(self.arguments[0]))

    def read(self, host: Host) -> Optional[str]:
        return str(hsmp.send(host, int(self.arguments[0]), hsmp.POWER_LIMIT)[0])

    def write(self, host: Host, value: str) -> None:
        hsmp.send(host, int(self.arguments[0]), hsmp.SET_POWER_LIMIT, int(value))

    def show(self, value: str) -> str:
        return say("{:g} W", int(value) / 1000)


def state(context: Context) -> List[Statement]:
    refusal = limits_driver.refusal(context.host, context.plan)
    if refusal:
        raise refusal
    return context.each(lambda make: make(context), [_boost, _power])


def _boost(context: Context) -> Optional[Statement]:
    plan, limit = context.plan, context.plan.settings.boost_limit
    if not any(limit):
        return None
    ids, wants = apic.by_cpu(context.host), []
    for core in (core for core in plan.topology.cores if core & context.online):
        # The threads of a core share one limit, so a core that is in both sets gets the workload's.
        mhz = limit.isolated if core & plan.isolated else limit.housekeeping
        if mhz:
            knob = BoostKnob(_socket(context, core), str(ids[min(core & context.online)]))
            wants.append(_want(context, knob, mhz))
    return Statement("cpu.boost_limit", say("boost_limit = {}", as_names(str(limit))), wants)


def _power(context: Context) -> Optional[Statement]:
    limit, wants = context.plan.settings.power_limit, []
    if limit == "default":
        return None
    for socket in (_socket(context, cpus) for cpus in context.plan.topology.sockets if cpus & context.online):
        (most,) = hsmp.send(context.host, int(socket), hsmp.POWER_LIMIT_MAX)
        milliwatts = most if limit == "max" else int(limit) * 1000
        if milliwatts > most:
            problem = f"power_limit = {limit} is over the {most / 1000:g} W that socket {socket} allows"
            place = limits_driver.place(context.host, context.plan, "power_limit")
            raise UserError(f"{place}: {problem}", "Write power_limit = max, or raise cTDP in the firmware.")
        wants.append(_want(context, PowerKnob(socket), milliwatts))
    return Statement("cpu.power_limit", say("power_limit = {}", as_names(str(limit))), wants)


def _socket(context: Context, cpus: CpuSet) -> str:
    return context.host.read(f"{CPU_FOLDER}/cpu{min(cpus & context.online)}/topology/physical_package_id")


def _want(context: Context, knob: Knob, value: int) -> Want:
    actual = knob.read(context.host) or ""
    return Want(knob, actual, actual == str(value), [str(value)])
