"""Measures how often a spinning thread is interrupted on each CPU, and by what."""
