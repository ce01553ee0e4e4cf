"""The catalogue: one module per family of fusions.

A family's file holds its definition, which reads a `Call` and builds an `Epilogue` (always named `e`), and then its
classes and wrappers. The definitions share the readers of `products` and the writers of `results` and `gradients`.
"""
