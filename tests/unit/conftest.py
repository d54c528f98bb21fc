import os

from guard import leave_this_machine_alone, write_only_in_own_tree  # noqa: F401

# The captures are other people's files, so they are not in the repository.
collect_ignore = [] if os.environ.get("EPYC_TOPOLOGIES") else ["test_captures.py"]
