"""The formats that stages exchange. Each carries a version, and `usage.avsc` defines the record."""
