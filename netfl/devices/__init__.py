"""The fleet: what each device is, and how long it computes."""
