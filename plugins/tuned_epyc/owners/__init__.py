"""Who holds which cores. Every command that picks or judges CPUs asks this layer, which only reads."""
