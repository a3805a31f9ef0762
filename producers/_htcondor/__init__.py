"""Poll the collectors of an HTCondor pool."""
