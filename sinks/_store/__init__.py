"""The DuckDB store: its sink and its reports."""
