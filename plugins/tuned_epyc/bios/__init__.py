"""What each profile wants of the firmware, and the judging of a BIOS's saved settings against that."""
