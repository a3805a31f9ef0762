"""For each kind of source: take a batch through its accounting rules, key by key, against the table."""
