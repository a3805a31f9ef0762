"""Topics copied into a DuckDB file, so that millions of records are compared on disk and not in memory."""
