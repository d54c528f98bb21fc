"""Names the process behind each interruption, and its reason, from the kernel's tracepoints."""
