"""Says in plain words what a task was doing, from the kernel functions on its stack, and what to do about it."""

import functools
import re
from typing import NamedTuple, Optional, Sequence, Tuple

from tuned_epyc.jitter import remedies


class Reason(NamedTuple):
    id: str
    text: str  # It follows the culprit's name. {} stands for a detail, such as a module's name.
    remedy: str = ""
    function: str = ""

    def about(self, detail: str) -> "Reason":
        return self._replace(text=self.text.replace("{}", detail))


_OFF_HOURS = "Do that before the workload starts."
_LOCK = "Lock the workload's memory with mlockall()."
_KEEP_MAPPED = "Every thread of a process shares its memory map: map memory at the start, and keep it."
_OWN_CPU = "Give each thread a CPU of its own."
_NO_FAIR_SERVER = "Set fair_server = off."
_COMPACTION_REMEDY = _LOCK + " Compaction skips it while vm.compact_unevictable_allowed is 0."

# The longer lists of kernel functions, for the table below.
_MODULE_LOAD = "load_module init_module_from_file do_init_module do_free_init"
_PERF = (
    r"\w+_sys_perf_event_open perf_event_(release_kernel|exit_task|init_task) "
    "perf_(sched_delayed|ioctl|read|swevent_hrtimer)"
)
_BPF = "__sys_bpf bpf_prog_free_deferred bpf_link_release do_seccomp"
_TRACING = r"tracepoint_(add_func|probe_unregister) ftrace_(startup|shutdown) \w*(register|arm)_kprobe"
_COMPACTION = "sysctl_compaction_handler compact_node compact_zone kcompactd"

# Each row has the kernel functions that show a reason, and then that reason's id, text and remedy. The first row that
# matches counts, so a purpose (loading a module) is listed before the steps that it takes (unmapping memory).
_BY_FUNCTION = (
    (_MODULE_LOAD, "module-load", "loaded the module {}", "Add it to preload_modules."),
    (r"\w+_sys_delete_module free_module", "module-unload", "unloaded the module {}", "Leave it loaded."),
    ("_cpu_up _cpu_down cpuhp_thread_fun", "cpu-hotplug", "took a CPU offline or online", _OFF_HOURS),
    ("copy_net_ns", "netns", "made a network namespace", "Start containers before the workload."),
    ("cleanup_net", "netns", "removed a network namespace", "Keep containers until the workload stops."),
    (r"unregister_netdevice\w*", "netdev", "removed a network interface", "Keep it until the workload stops."),
    (_PERF, "perf", "used perf", "Start a profiler before the workload, and leave it running."),
    (_BPF, "bpf", "loaded or freed a BPF program or seccomp filter", _OFF_HOURS),
    (_TRACING, "tracing", "turned tracing on or off", _OFF_HOURS),
    ("netstamp_clear", "timestamps", "turned packet timestamps on or off", "Keep one socket with timestamps open."),
    (r"__nf_(un)?register_net_hook", "netfilter", "added or removed a firewall chain", _OFF_HOURS),
    ("cpuset_css_online cpuset_css_offline", "cpusets", "turned cpusets on or off", "Keep one container running."),
    ("once_deferred", "first-use", "was the first since the boot to use a network protocol"),
    ("task_sched_runtime", "cpu-time", "read the CPU time of a thread whose turn was over", _OWN_CPU),
    ("drop_caches_sysctl_handler", "drop-caches", "dropped the caches", _OFF_HOURS),
    ("set_max_huge_pages", "huge-pages", "changed the count of huge pages", "Reserve them at boot."),
    (_COMPACTION, "compaction", "compacted memory", _COMPACTION_REMEDY),
    ("vmstat_refresh", "stat-refresh", "refreshed the memory statistics", "Leave vm.stat_refresh alone."),
    ("vmstat_shepherd vmstat_update", "vmstat", "folded the memory statistics", "Raise vm.stat_interval."),
    ("khugepaged", "thp", "merged pages into a huge page", "Turn off transparent huge pages."),
    ("ksm_scan_thread", "ksm", "merged equal pages", "Turn off KSM."),
    ("task_numa_work do_numa_page", "numa-balancing", "balanced memory between nodes", "Turn off NUMA balancing."),
    ("shrink_folio_list shrink_page_list", "reclaim", "reclaimed memory", _LOCK),
    (r"\w+_sys_(migrate_pages|move_pages|mbind)", "move-pages", "moved pages between nodes", _OFF_HOURS),
    (r"\w+_sys_(munmap|brk|mremap|mmap)", "munmap", "unmapped memory", _KEEP_MAPPED),
    (r"\w+_sys_mprotect", "mprotect", "changed the protection of memory", _KEEP_MAPPED),
    (r"\w+_sys_madvise", "madvise", "gave memory back with madvise", "Tell the allocator to keep what is freed."),
    ("dup_mmap dup_mm", "fork", "forked", "Use posix_spawn, or fork before the hot threads start."),
    ("do_wp_page wp_page_copy", "copy-on-write", "wrote to a copy-on-write page", "Write to each page at the start."),
    (r"\w+_sys_membarrier", "membarrier", "called membarrier", "Turn that off in the program's runtime."),
    (r"msr_read msr_write (rd|wr)msr\w*_on_cpus?", "msr", "used the CPU's MSRs", "Monitor housekeeping CPUs alone."),
    (r"mce_timer_fn", "machine-check-poll", "polled for machine checks", remedies.MACHINE_CHECK_POLL),
    ("clocksource_watchdog", "tsc-check", "checked the TSC", remedies.TSC_CHECK),
    ("clock_was_set", "clock-set", "set the clock", "Let the time service slew the clock, and not step it."),
    ("dl_task_timer", "deadline-timer", "ran the timer of the fair server, or of a deadline task", _NO_FAIR_SERVER),
    (r"sched_cfs_\w+_timer", "cpu-quota", "ran the timer of a cgroup's CPU quota", "Remove CPUQuota= or cpu.max."),
    ("drain_all_stock", "cgroup-drain", "drained a memory cgroup, to remove or limit it", _OFF_HOURS),
    ("proc_sys_call_handler", "sysctl", "wrote or read a sysctl", _OFF_HOURS),
    (r"\w*sched_setaffinity cpuset_\w+", "affinity", "changed the CPUs of a task", _OFF_HOURS),
    ("invalidate_bh_lrus", "block-device", "closed a block device or unmounted a file system", _OFF_HOURS),
    (r"_*lru_add_drain_all", "page-lists", "made the CPUs drain their lists of pages", _OFF_HOURS),
    ("complete_signal", "signal", "sent a signal to a task on the CPU", "Send signals to a housekeeping thread."),
)
_KNOWN = [(re.compile(functions.replace(" ", "|")), Reason(*words)) for functions, *words in _BY_FUNCTION]

# These functions only deliver an interruption, so they say nothing of its purpose.
_DELIVERY = re.compile(
    r"trace|trigger|smp_call|call_function|on_each_cpu|generic_exec_single|text_poke|jump_label|static_key|irq_work"
    r"|wake|ttwu|kick|resched|queue_work|insert_work|schedule_on_each_cpu|^0x"
)

OTHER = Reason("other", "called the kernel function {}")
WORK = Reason("work", "queued the kernel work {}")
WAKE = Reason("wake-up", "woke {}", "A thread that polls needs no waking.")
RAN = Reason("ran", "ran on the CPU")
WOKE_UP = Reason("woke-up", "woke up on the CPU", "A thread that polls needs no waking.")
SHARED = Reason("shared", "shared the CPU with another pinned task", _OWN_CPU)
THROTTLED = Reason("throttled", "was throttled", "Remove its CPUQuota=, or set kernel.sched_rt_runtime_us to -1.")
OWN_TIMER = Reason("timer", "set a timer", "Keep timers and sleeps in threads on housekeeping CPUs.")
KERNEL_TIMER = Reason("kernel-timer", "set the kernel timer {}")
TICK = Reason("tick", "ran the tick")
TIMER_LIMIT = Reason("timer-limit", "reloaded the CPU's timer, with nothing due")
DEVICE = Reason("device", "took {}")
NMI = Reason("nmi", "took a non-maskable interrupt, for {}", remedies.STOP_PROFILERS)
UNTOLD = Reason("untold", "got {}, from a sender that the trace does not show")
MANY = Reason("many", "had further culprits, too many to list")

# What keeps the tick running, by the kernel's own name for it.
TICK_NEEDS = {
    "POSIX_TIMER": Reason("cpu-timer", "kept the tick running for a CPU-time limit or timer", "Remove that limit."),
    "PERF_EVENTS": Reason("perf", "kept the tick running for perf", "Do not sample this CPU."),
    "CLOCK_UNSTABLE": Reason("unstable-tsc", "kept the tick running for an unstable TSC", "See `journalctl -k`."),
    "SCHED": Reason("tick", "kept the tick running for a second runnable task or a CPU quota"),
}


def of(stack: Sequence[str], otherwise: Reason) -> Reason:
    """The reason that the stack shows, or `otherwise`. Its `function` is the innermost that is not mere delivery."""
    known, function = _recognise(tuple(stack))
    return (known or otherwise.about(function))._replace(function=function)


@functools.lru_cache(maxsize=512)
def _recognise(stack: Tuple[str, ...]) -> Tuple[Optional[Reason], str]:
    known = next((reason for pattern, reason in _KNOWN if any(map(pattern.fullmatch, stack))), None)
    return known, next((name for name in stack if not _DELIVERY.search(name)), stack[-1] if stack else "(unknown)")
