"""Core performance boost. TuneD has an option for it only from 2.24, and only for newer kernels."""

from typing import List

from tuned_epyc.host.system import CPU_FOLDER
from tuned_epyc.reconciler.knobs import Context, Statement, files_statement


def state(context: Context) -> List[Statement]:
    host, boost = context.host, context.plan.settings.boost
    if boost == "default":
        return []
    # Prefer the switch for the whole machine. Beside it, a policy's own can refuse writes or, before 6.10, read wrong.
    paths = host.glob(CPU_FOLDER + "/cpufreq/boost")
    # The policy of an offline CPU cannot be read, so it is left out.
    paths = paths or [path for path in host.glob(CPU_FOLDER + "/cpufreq/policy*/boost") if host.get(path) is not None]
    absent = "no cpufreq driver offers boost; it may be off in the firmware"
    return [files_statement(context, "cpu.boost", f"boost {boost}", paths, "1" if boost == "on" else "0", absent)]
