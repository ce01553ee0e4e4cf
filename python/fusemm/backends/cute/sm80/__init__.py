"""The portable mainloop, for SM80 and newer."""
