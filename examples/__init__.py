"""Worked examples of using the library. The benchmarks are in `experiments`."""
