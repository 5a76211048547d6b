"""Speed and memory, measured beside other libraries. Run them all with `python -m benchmarks`."""
