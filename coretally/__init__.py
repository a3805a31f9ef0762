"""A usage ledger for research computing.

The command line, settings, topics, tables and `coretally.client` are the public interface. Every Python module
whose name starts with an underscore is private.
"""
