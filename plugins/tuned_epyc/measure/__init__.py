"""Measures the memory, the fabric and the clocks of this machine, and judges each part against its peers."""
