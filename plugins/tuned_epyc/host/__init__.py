"""Access to the running machine: its files, tasks, IRQs, cgroups and systemd. Nothing here knows of a plan."""
