"""What `epyc-tune status` gathers and prints."""
