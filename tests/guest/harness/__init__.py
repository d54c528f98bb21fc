"""Boot Debian on an emulated two-socket EPYC and drive it from tests. See docs/testing.md."""

from .apt import download
from .guest import Guest
from .host import DEFAULT_RELEASE, GuestError
from .image import UEFI_RELEASE, boot

__all__ = ["DEFAULT_RELEASE", "UEFI_RELEASE", "Guest", "GuestError", "boot", "download"]
