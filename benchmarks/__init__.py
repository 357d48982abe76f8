"""Runs `make bench`. table.py lists the benchmarks, and docs/performance.md has the results."""
