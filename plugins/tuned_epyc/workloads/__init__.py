"""Named workloads: their file, their placement on isolated cores, and the record that keeps it stable."""
