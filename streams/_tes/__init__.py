"""The accounting rules for GA4GH TES."""
