"""CPU feature flags, from sysfs. On older kernels, reading /proc/cpuinfo would interrupt the other CPUs."""

from tuned_epyc.host.system import CPU_FOLDER, Host

# The kernel's X86_FEATURE numbers: 32 * word + bit. Words 4 and 6 mirror CPUID registers, so they never change.
HYPERVISOR = 4 * 32 + 31
SVM = 6 * 32 + 2


def has(host: Host, feature: int) -> bool:
    return f"{feature:04X}" in (host.get(f"{CPU_FOLDER}/modalias") or "").split(",")
