"""Checks the running machine against the active profile. Nothing in this package changes the machine."""
