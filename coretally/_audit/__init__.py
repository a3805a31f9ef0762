"""Check the books: compare `usage` with the raw data before it and the sinks after it, and explain one record."""
