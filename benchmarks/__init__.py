"""Benchmarks pgsluice against Debezium, on the same rows and servers. `README.md` describes the method."""
