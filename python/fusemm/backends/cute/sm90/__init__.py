"""Hopper's mainloop."""
