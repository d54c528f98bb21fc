"""Addons: small EFI files whose arguments systemd-stub (254 or later) appends to those of a unified kernel image.

With an addon the image itself is never rebuilt, and the arguments outlast a kernel upgrade."""

import shlex
import struct
from typing import List, Tuple

from tuned_epyc import cmdline
from tuned_epyc.errors import UserError
from tuned_epyc.host.system import Host, output_of

FOLDER = "/loader/addons"  # On the partition that holds the image.
OURS = FOLDER + "/tuned-epyc.addon.efi"
# The addon is built here, and stays here after it is cleared, so that the same arguments need no second signature.
BUILT = "/var/lib/tuned-epyc/tuned-epyc.addon.efi"

_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"


def _parse(data: bytes) -> Tuple[List[str], bool]:
    """The arguments in the .cmdline section of a 64-bit PE file, and whether it has a table of certificates."""
    (header,) = struct.unpack_from("<I", data, 0x3C)
    count, optional_size = struct.unpack_from("<H12xH", data, header + 6)
    (certificates,) = struct.unpack_from("<I", data, header + 24 + 148)
    line = b""
    for index in range(count):
        name, size, stored, offset = struct.unpack_from("<8sI4xII", data, header + 24 + optional_size + 40 * index)
        (content,) = struct.unpack_from(f"{stored}s", data, offset)
        line = content[:size].rstrip(b"\0") if name == b".cmdline" else line
    return cmdline.split(line.decode("utf-8", "replace")), certificates > 0


def has_secure_boot(host: Host) -> bool:
    return (host.get(_SECURE_BOOT) or "").endswith("\1")


def arguments_in(host: Host, path: str) -> List[str]:
    """What the file adds at boot. The stub skips an addon that is damaged, or unsigned under Secure Boot."""
    try:
        arguments, is_signed = _parse(host.read_bytes(path))
    except (FileNotFoundError, struct.error):
        return []
    return arguments if is_signed or not has_secure_boot(host) else []


def how_to_sign(arguments: List[str]) -> str:
    keys = "--secureboot-private-key=KEY --secureboot-certificate=CERTIFICATE"
    return (
        f"With the key that signs your kernel image, run `ukify build --cmdline={shlex.quote(' '.join(arguments))} "
        f"{keys} --output={BUILT}`, and then `systemctl restart tuned`."
    )


def install(host: Host, partition: str, arguments: List[str]) -> None:
    if not arguments:
        remove(host, partition)
    if arguments_in(host, partition + OURS) == arguments:
        return
    if arguments_in(host, BUILT) != arguments:
        if has_secure_boot(host):
            raise UserError("Secure Boot accepts only a signed addon", how_to_sign(arguments))
        try:
            output_of(host, "ukify", "build", "--cmdline=" + " ".join(arguments), f"--output={BUILT}")
        except OSError as error:
            fix = "Install systemd-ukify if it is missing, and run `systemctl restart tuned`."
            raise UserError(str(error), fix) from None
        if arguments_in(host, BUILT) != arguments:
            raise UserError(f"ukify did not put the arguments in {BUILT}", "Reinstall systemd-ukify, and try again.")
    host.save(partition + OURS, host.read_exactly(BUILT))


def remove(host: Host, partition: str) -> bool:
    if not host.exists(partition + OURS):
        return False
    host.remove(partition + OURS)
    host.remove_if_empty(partition + FOLDER)
    return True
