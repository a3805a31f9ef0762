"""Deliver usage to a Gratia collector, which can neither amend a record nor take one back."""
