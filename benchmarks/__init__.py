"""The measurements in docs/reference/benchmarks.md. Run `python -m benchmarks --help`."""
