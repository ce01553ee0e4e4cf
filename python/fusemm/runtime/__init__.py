"""What the machine offers: its GPUs, the mainloop that each uses, and the cache on disk."""
