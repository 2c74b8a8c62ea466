"""The warehouse example."""
