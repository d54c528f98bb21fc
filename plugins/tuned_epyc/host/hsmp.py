"""Messages to a socket's management unit, as defined in the kernel's asm/amd_hsmp.h."""

import errno
import fcntl
import struct
from typing import NamedTuple, Tuple

from tuned_epyc.host.system import Host
from tuned_epyc.message import safe, say

DEVICE = "/dev/hsmp"
MISSING = say("there is no {}: it needs HSMP on in the firmware, and the amd_hsmp driver", safe(DEVICE))

# struct hsmp_message: id, count of arguments, count of answers, eight words for arguments or answers, socket.
_MESSAGE = struct.Struct("=IHH8IH2x")
_IOCTL = 3 << 30 | _MESSAGE.size << 16 | 0xF8 << 8  # _IOWR(0xF8, 0, struct hsmp_message)


class Message(NamedTuple):
    id: int
    answers: int  # A message with no answer sets something.


SET_POWER_LIMIT = Message(0x05, 0)  # In mW.
POWER_LIMIT = Message(0x06, 1)
POWER_LIMIT_MAX = Message(0x07, 1)
SET_BOOST_LIMIT = Message(0x08, 0)  # Takes a core's APIC id in the upper 16 bits, and MHz in the lower.
BOOST_LIMIT = Message(0x0A, 1)  # Takes the APIC id.
FCLK_MCLK = Message(0x0F, 2)  # In MHz.


def send(host: Host, socket: int, message: Message, *arguments: int) -> Tuple[int, ...]:
    words = (*arguments, *[0] * 8)[:8]
    packed = bytearray(_MESSAGE.pack(message.id, len(arguments), message.answers, *words, socket))
    try:
        # With the device opened read-only, the driver refuses any message that would change a setting.
        with open(host.path(DEVICE), "rb" if message.answers else "r+b", buffering=0) as device:
            fcntl.ioctl(device, _IOCTL, packed)
    except OSError as error:
        raise OSError(MISSING if error.errno == errno.ENOENT else f"{DEVICE}: {error.strerror}") from None
    return _MESSAGE.unpack(packed)[3 : 3 + message.answers]
