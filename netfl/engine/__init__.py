"""The clock, random streams, the task log, and handles to ordered work."""
