"""The boot loaders: reading the default entry, installing our arguments and clearing them. `loaders` is the way in."""
