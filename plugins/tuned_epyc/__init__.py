"""Plan, apply and verify Linux tuning for AMD EPYC."""

VERSION = "1.6.0"
