"""Intake and the meters: raw chunks in, usage records out."""
