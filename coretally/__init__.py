"""A usage ledger for research computing.

The command line, settings, topics and tables are the public interface. Every Python module whose name
starts with an underscore is private.
"""
