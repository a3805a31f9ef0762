"""HTCondor's slot ads as raw chunks. Producers and the file commands share this, and it interprets nothing."""
