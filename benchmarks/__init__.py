"""Measurements for docs/performance.md. Each module runs with `make bench NAME=module`."""
