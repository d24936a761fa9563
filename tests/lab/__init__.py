"""The real parts that tests, benchmarks and the demo run against, and the few stand-ins."""
