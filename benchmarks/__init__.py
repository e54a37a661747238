"""Measures this library beside TorchRec. `make bench` runs it; docs/performance.md has results."""
