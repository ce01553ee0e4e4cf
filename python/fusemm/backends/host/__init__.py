"""The NumPy back end: the reference that kernels are checked against, and what host arrays run on."""
