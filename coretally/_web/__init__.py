"""The dashboard: its API, its pages, and the views of the ledger that it keeps fresh."""
