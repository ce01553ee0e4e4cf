"""Device facts, the compile cache and launches."""
