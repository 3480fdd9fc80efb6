"""Benchmarks: the groups of cases, their checks and timing, and the reports."""
