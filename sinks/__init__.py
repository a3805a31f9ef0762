"""Deliver each version of each usage record exactly once."""
