"""Runs Debezium and pgsluice on the same SQL, from the same connector settings, and compares their topics."""
