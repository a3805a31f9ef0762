"""Lifecycle events, and their roll-up into workflows."""
