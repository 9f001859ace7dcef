"""Scenario files: units, distributions, overrides and their errors."""
