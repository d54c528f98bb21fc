"""Computes a plan from a machine and settings. Only settings_file touches the disk."""
