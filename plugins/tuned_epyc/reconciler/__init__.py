"""The reconciler: makes the running machine match the published plan, and undoes that from its journal."""
