"""Read-only HSMP queries to a socket's management unit, as defined in the kernel's asm/amd_hsmp.h."""

import fcntl
import struct
from typing import NamedTuple, Tuple

from tuned_epyc.host.system import Host
from tuned_epyc.verify.firmware.rule import Unseen

DEVICE = "/dev/hsmp"

# struct hsmp_message: id, count of arguments, count of answers, eight words for arguments or answers, socket.
_MESSAGE = struct.Struct("=IHH8IH2x")
_IOCTL = 3 << 30 | _MESSAGE.size << 16 | 0xF8 << 8  # _IOWR(0xF8, 0, struct hsmp_message)


class Question(NamedTuple):
    id: int
    answers: int


POWER_LIMIT = Question(0x06, 1)  # In mW.
POWER_LIMIT_MAX = Question(0x07, 1)
FCLK_MCLK = Question(0x0F, 2)  # In MHz.


def ask(host: Host, socket: int, question: Question) -> Tuple[int, ...]:
    message = bytearray(_MESSAGE.pack(question.id, 0, question.answers, *[0] * 8, socket))
    try:
        # With the device opened read-only, the driver refuses any message that would change a setting.
        with open(host.path(DEVICE), "rb", buffering=0) as device:
            fcntl.ioctl(device, _IOCTL, message)
    except FileNotFoundError:
        raise Unseen(f"there is no {DEVICE}: it needs HSMP on in the firmware, and the amd_hsmp driver") from None
    except OSError as error:
        raise Unseen(f"{DEVICE}: {error.strerror}") from None
    return _MESSAGE.unpack(message)[3 : 3 + question.answers]
