"""The one resident part, which keeps the threads of workloads and containers where they belong."""
