"""These tests share the helpers and the guard of the unit tests."""

from guard import leave_this_machine_alone, write_only_in_own_tree  # noqa: F401
