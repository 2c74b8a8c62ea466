"""The fraud example."""
