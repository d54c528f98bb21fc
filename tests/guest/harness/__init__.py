"""Boot Debian on an emulated two-socket EPYC and drive it from tests. See docs/testing.md."""

from . import loaders
from .apt import download
from .guest import Guest
from .host import DEFAULT_RELEASE, GuestError
from .image import boot

__all__ = ["DEFAULT_RELEASE", "Guest", "GuestError", "boot", "download", "loaders"]
