"""How a product's operands reach the tensor cores: copies, loaders and decoders."""
