import os

from guard import leave_this_machine_alone, write_only_in_own_tree  # noqa: F401

# The captures, the matrices and the dumps are other people's files, so they are not in the repository.
_FOLDERS = {
    "test_captures.py": "EPYC_TOPOLOGIES",
    "test_matrices.py": "EPYC_MATRICES",
    "test_real_dumps.py": "EPYC_BIOS_DUMPS",
}
collect_ignore = [name for name, variable in _FOLDERS.items() if not os.environ.get(variable)]
