"""Makes `QuantizedTensor` a pytree in torch and JAX, whose leaves are its stored arrays, and safe for `torch.load`."""

from typing import Any

from .format import PART_NAMES, Encoding

Context = tuple[Encoding, tuple[str, ...]]  # The encoding, and the names of the leaves.


def _flatten(tensor: Any) -> tuple[list[Any], Context]:
    stored = tensor.stored()
    names = tuple(name for name in PART_NAMES if name in stored)
    return [stored[name] for name in names], (tensor.encoding, names)


def _unflatten(cls: Any, context: Context, leaves: Any) -> Any:
    encoding, names = context
    return cls.from_stored(encoding, dict(zip(names, leaves, strict=True)))


def register_tuple_with_torch(kind: type) -> None:
    """For a named tuple of such tensors: `torch.load` opens it, and an exported program that takes it can be saved."""
    import torch
    from torch.utils import _pytree

    torch.serialization.add_safe_globals([kind])
    _pytree._register_namedtuple(kind, serialized_type_name=f"fusemm.{kind.__name__}")


def register_with_jax(cls: Any) -> None:
    """Lets the class cross `jit`, `vmap`, `scan`, `device_put` and the like."""
    import jax

    def flatten_with_keys(tensor: Any) -> tuple[list[Any], Context]:
        leaves, context = _flatten(tensor)
        return list(zip(map(jax.tree_util.GetAttrKey, context[1]), leaves, strict=True)), context

    jax.tree_util.register_pytree_with_keys(
        cls, flatten_with_keys, lambda context, leaves: _unflatten(cls, context, leaves), _flatten
    )


def register_with_torch(cls: Any) -> None:
    """Lets `torch.load` open the class with its defaults, and `torch.export` and `torch.func` see its arrays."""
    import torch
    from torch.utils import _pytree

    # torch follows a key as a real attribute, and saves the context as JSON.
    def flatten(tensor: Any) -> tuple[list[Any], list[Any]]:
        return [tensor.stored()], list(tensor.encoding)

    def flatten_with_keys(tensor: Any) -> tuple[list[Any], list[Any]]:
        return [(_pytree.GetAttrKey("_arrays"), tensor.stored())], list(tensor.encoding)

    def unflatten(children: Any, fields: list[Any]) -> Any:
        return cls.from_stored(Encoding(*fields), *children)

    torch.serialization.add_safe_globals([cls])
    _pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name="fusemm.QuantizedTensor", flatten_with_keys_fn=flatten_with_keys
    )
