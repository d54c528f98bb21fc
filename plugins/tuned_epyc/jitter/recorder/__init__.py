"""The flight recorder: it keeps each interruption of the isolated CPUs, and answers for any stretch of time."""
