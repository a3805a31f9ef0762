"""Poll a GA4GH TES server."""
