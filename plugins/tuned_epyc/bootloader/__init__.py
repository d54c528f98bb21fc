"""The boot loader: the arguments in its default entry, and our record of when they changed."""
