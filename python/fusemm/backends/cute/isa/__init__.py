"""Instructions: the thin layer over CuTeDSL and PTX that all kernels are written in."""
