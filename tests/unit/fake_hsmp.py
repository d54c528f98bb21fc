"""Sends our ioctls to a stand-in for the HSMP driver, which is built against the kernel's header."""

import ctypes
import fcntl
import os
import subprocess
from types import SimpleNamespace

from machines import ROOT


def install(folder, monkeypatch):
    """Returns the driver's limits, and `writers`: the messages that came through a device opened for writing."""
    path = str(folder / "driver.so")
    subprocess.check_call(["cc", "-shared", "-fPIC", "-o", path, os.path.join(ROOT, "tests/unit/hsmp_driver.c")])
    library, writers = ctypes.CDLL(path), []

    def ioctl(device, command, message):
        may_write = fcntl.fcntl(device, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        writers.extend([bytes(message)] * may_write)
        shared = (ctypes.c_char * len(message)).from_buffer(message)
        error = library.answer(ctypes.c_ulong(command), shared, ctypes.c_ulong(len(message)), may_write)
        if error:
            raise OSError(error, os.strerror(error))

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    power, boost = (ctypes.c_uint * 2).in_dll(library, "power"), (ctypes.c_uint * 256).in_dll(library, "boost")
    return SimpleNamespace(power=power, boost=boost, writers=writers)
