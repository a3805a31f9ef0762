"""The accounting rules for HTCondor pilots."""
