"""Runs in the guest. Stands for a workload with a spinning thread, a sleeping thread and a helper.

Usage: trader SPINNING_CPU SLEEPING_CPU FIFO_PRIORITY. The helper does each chore that is written to /run/trader.
"""

import ctypes
import mmap
import os
import sys
import threading
import time

libc = ctypes.CDLL(None)
SET_NAME, MEMBARRIER, PRIVATE_EXPEDITED, REGISTER_PRIVATE_EXPEDITED = 15, 324, 8, 16
CURRENT_AND_FUTURE = 3
SIZE = 1 << 16


def become(name, cpu):
    libc.prctl(SET_NAME, name.encode())
    os.sched_setaffinity(0, [cpu])


def touched(size=SIZE):
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.write(bytes(size))
    return memory


def protect():
    kept.append(touched())
    libc.mprotect(ctypes.byref(ctypes.c_char.from_buffer(kept[-1])), SIZE, mmap.PROT_READ)


def give_back():
    kept.append(touched())
    kept[-1].madvise(mmap.MADV_DONTNEED)


def helper():
    become("logger", 0)
    libc.syscall(MEMBARRIER, REGISTER_PRIVATE_EXPEDITED, 0, 0)
    os.mkfifo("/run/trader")
    chores = {
        "munmap": lambda: touched().close(),
        "mprotect": protect,
        "mlockall": lambda: libc.mlockall(CURRENT_AND_FUTURE),
        "madvise": give_back,
        "membarrier": lambda: libc.syscall(MEMBARRIER, PRIVATE_EXPEDITED, 0, 0),
    }
    for chore in open("/run/trader", "r+b", buffering=0):  # noqa: SIM115
        for _ in range(30):
            chores[chore.decode().strip()]()
            time.sleep(0.01)


def sleeper():
    """Each byte wakes it. After `t` it sleeps on a timer, and after `p` it touches a new page."""
    become("sleeper", int(sys.argv[2]))
    os.mkfifo("/run/sleeper")
    pipe = os.open("/run/sleeper", os.O_RDWR)
    while True:
        byte = os.read(pipe, 1)
        for _ in range(60 * (byte == b"t")):
            libc.usleep(10000)
        if byte == b"p":
            touched().close()  # Unmapping empties the CPU's list of new pages, so the next page stays on the list.
            kept.append(touched(mmap.PAGESIZE))


kept = []
for work in (helper, sleeper):
    threading.Thread(target=work, daemon=True).start()
time.sleep(1)
become("trader", int(sys.argv[1]))
if int(sys.argv[3]):
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(int(sys.argv[3])))
# A lock that is never released makes a loop with no system call, and ctypes lets the other threads run meanwhile.
lock = ctypes.c_int()
libc.pthread_spin_init(ctypes.byref(lock), 0)
libc.pthread_spin_lock(ctypes.byref(lock))
libc.pthread_spin_lock(ctypes.byref(lock))
