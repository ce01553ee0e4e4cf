"""Loads quantised checkpoints into transformers' models, at their stored size.

`settings` reads the configuration into the `layouts` that it allows. `files` groups the stored tensors by weight,
`plan` assigns those to the model's parameters, and `quantizer` fills them from within transformers' own loading loop.
"""

from .loading import from_pretrained

__all__ = ["from_pretrained"]
