"""Plan, apply and verify Linux tuning for AMD EPYC."""

VERSION = "1.5.0"
