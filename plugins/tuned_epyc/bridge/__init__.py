"""The bridge to TuneD: what its function and plugin do, what they publish, and which profile is active."""
