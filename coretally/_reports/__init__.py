"""Totals, costs and balances from the store, for `report` and the dashboard alike."""
