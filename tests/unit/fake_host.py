"""A made-up /proc and /sys that answers writes as the kernel does, and can die after any change."""

import errno
import os
import re
import shutil

from fake_cgroups import FakeCgroups
from fake_systemd import FakeSystemd
from machines import M32, ROOT
from tuned_epyc import cpulist, process
from tuned_epyc.bridge import published
from tuned_epyc.host import tasks
from tuned_epyc.host.system import CPU_FOLDER, Host
from tuned_epyc.keeper import service
from tuned_epyc.reconciler import journal, life_cycle
from tuned_epyc.workloads import record

GRUB_TOOLS = os.path.join(ROOT, "build/grub-common/usr/bin")  # Unpacked by `make setup`.
KERNEL, PER_CPU = 0x00200000, 0x04200000
UNBOUND = "/sys/devices/virtual/workqueue/cpumask"
WRITEBACK = "/sys/bus/workqueue/devices/writeback/cpumask"
DEFAULT_IRQ = "/proc/irq/default_smp_affinity"
WATCHDOG = "/proc/sys/kernel/watchdog_cpumask"
PAGES = "/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages"
RESERVED = "/sys/kernel/mm/hugepages/hugepages-2048kB/resv_hugepages"
TIMER_LIST = "/proc/timer_list"
KSWAPD, RCU = 50, 51


class Killed(BaseException):
    """No handler in the code under test sees it, as with SIGKILL."""


class FakeHost(Host):
    def __init__(self, root, topology=M32):
        super().__init__(str(root))
        self.machine = topology
        self.everywhere = cpulist.to_text(topology.online)
        self.systemd = FakeSystemd(self)
        self.cgroups = FakeCgroups(self)
        self.tools = {}  # Stand-ins for other programs, by name.
        self.leaders = {}  # From the id of a further thread to that of its process.
        self.changes = []
        self.die_after = None
        self.managed = {}  # IRQ number to errno.
        self.full = set()  # CPUs that have no vector left.
        self.most_pages = 10**9
        self.used_pages = {}  # From the path of a node's nr_hugepages to the count that programs use.
        self.on_sleep = lambda: None
        self.slept = 0
        self._populate()

    def _populate(self):
        for name, value in {
            "online": self.everywhere,
            "possible": self.everywhere,
            "isolated": "",
            "nohz_full": "(null)",
        }.items():
            self.put(f"{CPU_FOLDER}/{name}", value)
        for path in (UNBOUND, WRITEBACK, DEFAULT_IRQ):
            self.put(path, cpulist.to_mask(self.machine.online))
        self.put(WATCHDOG, self.everywhere)
        self.put("/proc/sys/kernel/random/boot_id", "boot-1")
        self.put("/proc/cmdline", "ro quiet")
        self.put("/proc/uptime", "1000.0 1")
        self.put(TIMER_LIST, "cpu: 0\n  .nohz_mode      : 2\njiffies: 7")
        for node in self.machine.nodes:
            for name in ("nr_hugepages", "free_hugepages"):
                self.put(f"/sys/devices/system/node/node{node.id}/hugepages/hugepages-2048kB/{name}", "0")
        self.put(RESERVED, "0")
        self.add_task(1, "systemd", cgroup="/init.scope")
        self.add_task(KSWAPD, "kswapd0", KERNEL, cpulist.to_text(self.machine.nodes[0].cpus))
        self.add_task(RCU, "rcu_preempt", KERNEL)
        self.add_task(60, "ksoftirqd/0", PER_CPU, "0")
        self.add_task(61, "ksoftirqd/9", PER_CPU, "9")
        self.systemd.add("tuned.service")
        self.systemd.add("epyc-tune.service")
        self.systemd.add("epyc-keeper.service", active=False)

    def put(self, path, text):
        os.makedirs(os.path.dirname(self.path(path)), exist_ok=True)
        with open(self.path(path), "w", encoding="utf-8") as stream:
            stream.write(text + "\n")

    def add_task(
        self, pid, name, flags=0, mask=None, cpu=0, cgroup="/", tid=None, started=7, policy=0, priority=0, parent=0
    ):
        self.leaders.update({tid: pid} if tid and tid != pid else {})
        folder = f"/proc/{pid}/task/{tid or pid}"
        fields = ["S", str(parent), *["0"] * 48]
        fields[6], fields[19], fields[36:39] = str(flags), str(started), map(str, (cpu, priority, policy))
        self.put(folder + "/stat", f"{tid or pid} ({name}) {' '.join(fields)}")
        allowed = f"Cpus_allowed_list:\t{mask or self.everywhere}\nMems_allowed:\t1"
        self.put(folder + "/status", f"Name:\t{name}\nUid:\t0\t0\t0\t0\n{allowed}")
        self.put(folder + "/comm", name)
        self.put(folder + "/cgroup", "0::" + cgroup)

    def set_user(self, pid, real, effective=None):
        path, other = f"/proc/{pid}/task/{pid}/status", real if effective is None else effective
        self.put(path, re.sub(r"Uid:.*", f"Uid:\t{real}\t{other}\t{other}\t{other}", self.read(path)))

    def add_spinner(self, pid, name, cpu, policy=os.SCHED_FIFO, priority=50, **options):
        """A task that runs and never sleeps."""
        self.add_task(pid, name, mask=str(cpu), cpu=cpu, policy=policy, priority=priority, **options)
        folder = f"/proc/{pid}/task/{options.get('tid', pid)}"
        self.put(folder + "/stat", self.read(folder + "/stat").replace(") S ", ") R "))
        self.put(folder + "/status", self.read(folder + "/status") + "\nvoluntary_ctxt_switches:\t3")

    def add_irq(self, number, name, mask=None, effective=None, node=-1, device=None, driver="mlx5_core"):
        self.put(f"/sys/kernel/irq/{number}/actions", name)
        self.put(f"/proc/irq/{number}/node", str(node))
        self.put(f"/proc/irq/{number}/smp_affinity_list", mask or self.everywhere)
        self.put(f"/proc/irq/{number}/effective_affinity_list", effective or str(min(self.irq_cpus(number))))
        if device:
            self.put(f"/sys/bus/pci/devices/{device}/msi_irqs/{number}", "msix")
            self.put(f"/sys/bus/pci/drivers/{driver}/bind", "")
            if not self.exists(f"/sys/bus/pci/devices/{device}/driver"):
                os.symlink(f"../../drivers/{driver}", self.path(f"/sys/bus/pci/devices/{device}/driver"))

    def add_irqbalance(self, settings=""):
        self.put("/etc/default/irqbalance", settings)
        self.put("/proc/700/comm", "irqbalance")
        self.systemd.add("irqbalance.service", MainPID="700")
        self.systemd("try-restart", "irqbalance.service")

    def irq_cpus(self, number):
        return cpulist.parse(self.read(f"/proc/irq/{number}/smp_affinity_list"))

    def mask_of(self, pid):
        return cpulist.to_text(tasks.allowed(self, pid, pid))

    def state(self):
        """Every file but our own records, and what runs."""
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        found = {path[len(self.root) :]: self.read(path[len(self.root) :]) for path in paths}
        skipped = (
            "/lock",
            "/plan.json",
            "/enacted",
            "/chosen",
            "/keeper.lock",
            "/keeper-plan.json",
            "/kept.json",
            "/journal.json",
            "/effective_affinity_list",
        )
        return {path: text for path, text in found.items() if not path.endswith(skipped)}, self.systemd.running()

    def apply(self, plan=None):
        """Runs the unit, after publishing the plan or withdrawing it. Only the unit's own changes count."""
        die_after, self.die_after = self.die_after, None
        if plan:
            published.publish(self, plan)
        else:
            published.withdraw(self)
        self.changes, self.die_after = [], die_after
        outcome = life_cycle.apply(self)
        if plan and not service.is_needed(plan, record.read(self)):  # The real keeper then ends by itself.
            self.systemd.add("epyc-keeper.service", active=False)
        return outcome

    def comparable_state(self):
        """Like `state`, but blind to which housekeeping CPU an IRQ got, since that depends on the order of moves."""
        files, running = self.state()
        placed = {
            path for path, text in files.items() if path.endswith("smp_affinity_list") and text in set("01234567")
        }
        return {**files, **dict.fromkeys(placed, "a housekeeping CPU")}, running

    def has_journal(self):
        return self.exists(journal.PATH)

    def changed(self, what):
        self.changes.append(what)
        if self.die_after and len(self.changes) >= self.die_after:
            self.die_after = None
            raise Killed(what)

    def topology(self):
        return self.machine

    def is_root(self):
        return True

    def clock(self):
        return super().clock() + self.slept

    def sleep(self, seconds):
        self.slept += seconds
        self.on_sleep()

    def run(self, *command, stdin=""):
        if command[0] == "grub-script-check":
            return process.run([f"{GRUB_TOOLS}/{command[0]}"], stdin=stdin)
        tool = {"systemctl": self.systemd, **self.tools}.get(command[0])
        return tool(*command[1:]) if tool else process.Result(process.NOT_FOUND, "", f"{command[0]} is not installed")

    def write(self, path, value):
        if path.endswith("/cpuset.cpus.partition"):
            self.cgroups.set_partition(path.split("/")[-2], value)
            self.changed(path)
            return
        irq = re.fullmatch(r"/proc/irq/(\d+)/smp_affinity_list", path)
        if irq:
            self._move_irq(int(irq.group(1)), cpulist.parse(value))
        elif path in (UNBOUND, WRITEBACK, DEFAULT_IRQ) and max(map(len, value.split(","))) > 8:
            raise OSError(errno.EOVERFLOW, os.strerror(errno.EOVERFLOW))
        super().write(path, self._resize_pool(path, int(value)) if path.endswith("nr_hugepages") else value)
        self.changed(path)

    def _resize_pool(self, path, count):
        used = self.used_pages.get(path, 0)
        count = max(used, min(count, self.most_pages))
        self.put(path.replace("nr_hugepages", "free_hugepages"), str(count - used))
        return str(count)

    def use_pages(self, path, count):
        self.used_pages[path] = count
        self._resize_pool(path, int(self.read(path)))

    def _move_irq(self, number, cpus):
        refusal = self.managed.get(number) or (errno.ENOSPC if cpus <= self.full else 0)
        if refusal:
            self.changes.append(f"refused IRQ {number}")
            raise OSError(refusal, os.strerror(refusal))
        self.put(f"/proc/irq/{number}/effective_affinity_list", str(min(cpus - self.full)))

    def save(self, path, *text_and_mode):
        super().save(path, *text_and_mode)
        self.changed(path)

    def remove(self, path):
        if self.exists(path):
            super().remove(path)
            self.changed(path)

    def read_bytes(self, path):
        """As in the real /proc, any thread can also be reached under its own id."""
        own = re.fullmatch(r"/proc/(\d+)/task/\1/(\w+)", path) if self.leaders else None
        pid = own and self.leaders.get(int(own.group(1)))
        return super().read_bytes(f"/proc/{pid}/task/{own.group(1)}/{own.group(2)}" if pid else path)

    def end_process(self, pid):
        for tid in tasks.thread_ids(self, pid):
            self.end_thread(pid, tid)
        shutil.rmtree(self.path(f"/proc/{pid}"))

    def end_thread(self, pid, tid):
        folder = self.path(f"/proc/{pid}/task/{tid}")
        os.truncate(folder + "/comm", 0)  # As in the real /proc, an open file of it gives nothing any more.
        shutil.rmtree(folder)

    def change_task(self, tid, name=None, state=None, **changes):
        task, pid = tasks.read(self, tid, tid), self.leaders.get(tid, tid)
        now = {"mask": self.mask_of(tid), "policy": task.policy, "priority": task.priority, "started": task.started}
        now.update(tid=tid, parent=task.parent, cgroup=tasks.cgroup(self, tid, tid), cpu=task.cpu)
        user, path = tasks.user(self, pid), f"/proc/{pid}/task/{tid}/stat"
        self.add_task(pid, name or task.name, task.flags, **{**now, **changes})
        self.put(path, self.read(path).replace(") S ", f") {state or task.state} "))
        if user:
            self.set_user(pid, user)

    def affinity(self, tid):
        return (tasks.allowed(self, tid, tid) or frozenset()) & self.cpus("online")

    def set_affinity(self, tid, cpus):
        assert tasks.read(self, tid, tid).is_movable
        task = tasks.read(self, tid, tid)
        moved = {"cpu": min(cpus)} if task.state == "R" and task.cpu not in cpus else {}
        self.change_task(tid, mask=cpulist.to_text(cpus), **moved)
        self.changed(f"task {tid}")

    def set_scheduler(self, tid, policy, priority):
        self.change_task(tid, policy=policy & ~os.SCHED_RESET_ON_FORK, priority=priority)
        self.changed(f"task {tid}")


def busy_host(root):
    """M32 with something for every concern to do."""
    host = FakeHost(root)
    host.add_irq(30, "eth0-rx-0", "12", device="0000:41:00.0")
    host.add_irq(31, "eth0-rx-1")
    host.add_irq(32, "nvme0q5", "17")
    host.managed[32] = errno.EIO
    host.add_irqbalance("IRQBALANCE_BANNED_CPUS=00000010")
    host.systemd.add("cups.service", TriggeredBy="cups.socket", ConsistsOf="cups.socket")
    host.systemd.add("cups.socket")
    host.systemd.add("packagekit.service", active=False)
    host.put(CPU_FOLDER + "/cpufreq/boost", "1")
    host.put("/sys/kernel/debug/sched/migration_cost_ns", "500000")
    for cpu in (0, 8, 9):
        host.put(f"/sys/kernel/debug/sched/fair_server/cpu{cpu}/runtime", "50000000")
    host.put("/sys/fs/cgroup/cgroup.controllers", "cpuset cpu memory")
    host.put("/sys/fs/cgroup/cpuset.cpus.effective", host.everywhere)
    for unit in ("init.scope", "system.slice", "user.slice"):
        host.put(f"/sys/fs/cgroup/{unit}/cpuset.cpus", host.everywhere)
    return host
