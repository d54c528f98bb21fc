"""The ways in which a guest can boot."""

from pathlib import Path
from typing import NamedTuple, Optional

OVMF = Path("/usr/share/OVMF")


class Loader(NamedTuple):
    name: str  # A new disk's first boot runs /install-NAME, which must print guest-has-NAME.
    packages: tuple = ()  # They take the place of grub-pc.
    from_testing: tuple = ()  # More packages, which come from Debian's testing suite.
    script: Optional[Path] = None  # It changes the root folder that rootfs.sh made.
    variables: Optional[Path] = None  # The UEFI firmware's first variables. Without them the guest has a BIOS.
    release: Optional[str] = None  # The only release that can boot this way.


GRUB = Loader("grub")
GRUB_BLS = Loader(
    "grub",
    from_testing=("grub-pc-bin",),
    script=Path(__file__).with_name("rootfs-bls.sh"),
    release="13",  # GRUB 2.14 needs a newer C library than Debian 12 has.
)
SYSTEMD_BOOT = Loader(
    "systemd-boot",
    # Left to itself apt takes only the signed loader, without the stubs that ukify needs from systemd-boot-efi.
    packages=("systemd-boot", "systemd-boot-efi", "systemd-ukify", "sbsigntool", "dosfstools"),
    script=Path(__file__).with_name("rootfs-uefi.sh"),
    variables=OVMF / "OVMF_VARS_4M.fd",
    release="13",  # Older releases have no ukify.
)
SECURE_BOOT = Loader(
    "shim",
    packages=("shim-signed", "grub-efi-amd64", "grub-efi-amd64-signed", "dosfstools"),
    script=Path(__file__).with_name("rootfs-shim.sh"),
    # These hold Microsoft's keys. The firmware enforces them without SMM too.
    variables=OVMF / "OVMF_VARS_4M.ms.fd",
    release="13",  # Its kernel has the fair server, which lockdown hides.
)
