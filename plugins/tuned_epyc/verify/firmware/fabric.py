"""The power limit and the fabric's P-state of each socket, through HSMP."""

from typing import Callable, Iterator, Tuple

from tuned_epyc.host import hsmp
from tuned_epyc.host.system import Host
from tuned_epyc.message import say, why
from tuned_epyc.planning.plan import Plan
from tuned_epyc.planning.profiles import HPC, KVM_HOST
from tuned_epyc.verify.firmware import dmi
from tuned_epyc.verify.firmware.rule import Finding, Rule, Unseen

# The share of the configured speed that counts as full speed. Below 1, because DMI rounds speeds.
_FULL_SPEED = 0.97


def rules(host: Host, plan: Plan) -> Iterator[Rule]:
    if plan.profile == HPC and plan.settings.power_limit in ("default", "max"):
        expected = say("the power limit at its maximum")
        fix = say("Set cTDP and PPL to the part's maximum in the firmware, or set power_limit = max.")
        yield Rule("firmware.power_limit", expected, fix, lambda: _on_each_socket(_power, host, plan))
    if plan.profile != KVM_HOST:
        expected = say("the memory clock of P-state P0")
        fix = say("Set APBDIS to 1 and the SoC P-state to P0 in the firmware.")
        yield Rule("firmware.fabric_pstate", expected, fix, lambda: _on_each_socket(_clocks, host, plan))


def _on_each_socket(look: Callable[[Host, int], Finding], host: Host, plan: Plan) -> Finding:
    found = [look(host, socket) for socket in range(len(plan.topology.sockets))]
    lines = tuple(say("socket {} {}", socket, finding.actual) for socket, finding in enumerate(found))
    return Finding(all(finding.good for finding in found), say("; ").join(lines))


def _ask(host: Host, socket: int, question: hsmp.Message) -> Tuple[int, ...]:
    try:
        return hsmp.send(host, socket, question)
    except OSError as error:
        raise Unseen(why(error)) from None


def _power(host: Host, socket: int) -> Finding:
    limit, most = (_ask(host, socket, question)[0] for question in (hsmp.POWER_LIMIT, hsmp.POWER_LIMIT_MAX))
    return Finding(limit >= most, say("may draw {:g} W of {:g} W", limit / 1000, most / 1000))


def _clocks(host: Host, socket: int) -> Finding:
    """HSMP gives the clocks and not the P-state. Memory that runs below its configured speed is not in P0."""
    fabric, memory = _ask(host, socket, hsmp.FCLK_MCLK)
    speed = dmi.speed(dmi.slots(host))
    if not speed:
        raise Unseen(say("DMI does not give the memory's speed"))
    actual = say("runs its fabric at {} MHz and its memory at {} of {} MT/s", fabric, 2 * memory, speed)
    return Finding(2 * memory >= speed * _FULL_SPEED, actual)
