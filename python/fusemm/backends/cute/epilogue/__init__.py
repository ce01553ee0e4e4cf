"""Runs a formula over a tile of results, for any mainloop."""
