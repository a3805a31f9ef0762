"""How sources and stages are doing: for `status`, the Health page, metrics and health checks."""
