"""The measurements in docs/benchmarks.md. Run `python -m benchmarks --help`."""
