"""Who is where. Every command that picks or judges CPUs asks this layer, which only reads."""
