"""Simulated sites for `coretally demo`."""
