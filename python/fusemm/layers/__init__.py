"""Linear, MLP and mixture-of-experts layers. Each pass is one program, which torch and JAX differentiate through."""
