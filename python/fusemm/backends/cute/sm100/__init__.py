"""Blackwell's mainloop. UNVERIFIED: compiled, but never run."""
