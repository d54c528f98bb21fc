"""These tests share the helpers and the guard of the unit tests."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "unit"))

from guard import leave_this_machine_alone, write_only_in_own_tree  # noqa: F401
