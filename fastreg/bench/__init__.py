"""Benchmarks: the table of cases, the timer and the reports."""
