"""Site-side stages: they poll, frame and publish, and interpret nothing."""
