"""Virtual machines: placing guests on the host, describing their topology, and auditing defined guests."""
