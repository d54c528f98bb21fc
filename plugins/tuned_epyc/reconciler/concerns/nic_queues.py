"""Sets the count of queues of each NIC in `nic`.

TuneD's net plugin could do this, but it puts the old count back at each restart of TuneD, which resets the link twice.
It also knows a NIC only by its interface, and fails on a count above the driver's limit.
"""

import errno
from typing import List, Optional, Tuple

from tuned_epyc.errors import Warnings
from tuned_epyc.host import nics
from tuned_epyc.host.nics import Channels
from tuned_epyc.host.system import RUN_FOLDER, Host
from tuned_epyc.message import Name, safe, say
from tuned_epyc.reconciler.knobs import Context, Knob, Statement, Want


class QueuesKnob(Knob):
    """The argument is the interface. The value holds the four counts of `Channels`, separated by spaces."""

    kind = "nic-queues"

    def read(self, host: Host) -> Optional[str]:
        return _text(nics.channels(host, str(self))[1]) if nics.exists(host, str(self)) else None

    def write(self, host: Host, value: str) -> None:
        """A try resets the link, and a link that comes up starts the unit. So a count that the driver does not keep
        is tried only once in a boot, or the link would never stay up."""
        mark = f"{RUN_FOLDER}/queues-not-taken.{self}"
        if host.get(mark) == value:
            raise OSError("the driver did not take that count, and each try resets the link. Choose another count.")
        host.remove(mark)
        try:
            nics.set_channels(host, str(self), Channels(*map(int, value.split())))
        except OSError as error:
            if error.errno != errno.EINVAL:  # The kernel gives that answer before it touches the link.
                host.save(mark, value)
            raise
        if self.read(host) != value:
            host.save(mark, value)

    def show(self, value: str) -> str:
        counts = zip(Channels._fields, value.split())
        used = (say("{} {}", safe(name), Name(count)) for name, count in counts if count != "0" and name != "other")
        return say("queues {}", say(", ").join(used))

    def explain(self, error: Exception) -> str:
        is_refused = getattr(error, "errno", None) == errno.EINVAL
        fix = "Check that `ethtool -x` and `ethtool -n` show no rule for a queue that would go."
        return f"the driver refuses that count. {fix}" if is_refused else super().explain(error)


def _text(counts: Channels) -> str:
    return " ".join(map(str, counts))


def state(context: Context) -> List[Statement]:
    settings = context.plan.settings
    if settings.nic_queues == "default":
        return []
    count = len(context.plan.housekeeping) if settings.nic_queues == "housekeeping" else int(settings.nic_queues)
    found = {name: nics.interfaces(context.host, name) for name in settings.nic}
    absent = (say("{} has no interface, so its queues are not set", Name(name)) for name in found if not found[name])
    interfaces = sorted({interface for each in found.values() for interface in each})
    made = context.each(lambda interface: _want(context.host, interface, count), interfaces)
    expected, warnings = say("{} queues on each nic, or the most that it has", count), (each for _, each in made)
    return [Statement("nic.queues", expected, [want for want, _ in made], warnings=Warnings(absent, *warnings))]


def _want(host: Host, interface: str, count: int) -> Tuple[Want, Optional[str]]:
    try:
        most, now = nics.channels(host, interface)
    except OSError as error:
        raise OSError(f"{interface} has no count of queues to set ({error.strerror}). Take it out of nic.") from None
    # A driver has either queues that serve both directions, or separate queues for each.
    names = ["combined"] if now.combined else ["rx", "tx"]
    wanted = now._replace(**{name: min(count, getattr(most, name)) for name in names})
    limit = min(getattr(most, name) for name in names)
    warning = say("{} has at most {} queues, and not {}", Name(interface), limit, count) if limit < count else None
    return Want(QueuesKnob(interface), _text(now), now == wanted, [_text(wanted)]), warning
