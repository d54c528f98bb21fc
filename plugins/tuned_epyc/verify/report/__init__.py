"""The report: an archive from which a machine can be planned and debugged elsewhere."""
