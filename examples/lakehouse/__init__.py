"""The lakehouse example."""
