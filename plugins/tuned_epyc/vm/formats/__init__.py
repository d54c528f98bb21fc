"""Writes a placed guest in each hypervisor's configuration format."""
