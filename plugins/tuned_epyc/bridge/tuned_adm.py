"""Tells a user's choice of a profile from TuneD's own starts and stops. TuneD gives that to no plugin or function."""

import sys
import traceback

# The D-Bus methods behind `tuned-adm profile`, `auto_profile` and `off`, in every version of TuneD.
_METHODS = ("switch_profile", "auto_profile", "disable")


def is_choosing() -> bool:
    """Whether this process is TuneD, and is serving one of those commands. A rollback runs in another thread than the
    method that waits for it, so this looks at the calls of every thread."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(
        frame.f_code.co_name in _METHODS and frame.f_globals.get("__name__") == "tuned.daemon.controller"
        for frame in frames
    )
