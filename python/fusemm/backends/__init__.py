"""The back ends: NumPy on the host, CuTeDSL on the GPU."""
