"""Plan, apply and verify Linux tuning for AMD EPYC."""

VERSION = "1.3.0"
