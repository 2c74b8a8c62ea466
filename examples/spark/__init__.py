"""The Spark example."""
