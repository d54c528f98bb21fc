"""Finds what sets a machine apart from others of its model, in saved reports, captures and measurements."""
