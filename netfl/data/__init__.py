"""Data sets, and their partition among devices."""
