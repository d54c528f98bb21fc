"""cpufreq's boost switches: one for the whole machine and, from Linux 6.6, one for each policy.

A policy boosts only if both are on. Under amd-pstate the machine's switch reads 1 even with boost off in the firmware.
"""

import errno
from typing import Dict, List, NamedTuple, Optional

from tuned_epyc.host.system import CPU_FOLDER, Host

MACHINE = CPU_FOLDER + "/cpufreq/boost"


class Switches(NamedTuple):
    machine: Optional[str]
    policies: Dict[str, str]  # By path.
    offline: List[str]  # The paths of the policies that cannot be read, because their CPUs are offline.

    @property
    def in_effect(self) -> List[bool]:
        """Whether each policy boosts. Where policies have no switch, there is one item for the whole machine."""
        values = list(self.policies.values()) or ([] if self.machine is None else [self.machine])
        return [value == "1" and self.machine != "0" for value in values]


def read(host: Host) -> Switches:
    found = Switches(host.read_if_present(MACHINE), {}, [])
    for path in host.glob(CPU_FOLDER + "/cpufreq/policy*/boost"):
        try:
            found.policies[path] = host.read(path)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            found.offline.append(path)
    if found.machine is not None and set(found.policies.values()) == {"0"} and _policies_start_at_zero(host):
        return found._replace(policies={})
    return found


def _policies_start_at_zero(host: Host) -> bool:
    """Until Linux 6.10 a policy's switch could read 0 while it boosted, so "restoring" that 0 would turn boost off.

    Before 6.6 the switch is a vendor's backport, in which only acpi-cpufreq is assumed to have that fault.
    """
    release = host.kernel_release()
    driver = host.get(CPU_FOLDER + "/cpufreq/policy0/scaling_driver")
    return release < [6, 10] and (release >= [6, 6] or driver == "acpi-cpufreq")
