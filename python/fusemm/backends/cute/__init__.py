"""CuTeDSL kernels, and the lowering of programs to launches of them."""
