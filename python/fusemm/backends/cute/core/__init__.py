"""What every kernel shares: its entry point, its arguments, the tile scheduler and the barriers."""
