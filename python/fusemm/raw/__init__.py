"""Users' own CuTeDSL kernels, launched as they are."""
