"""The gate through which every torch tensor passes before its address reaches a back end.

A tensor is one of three things:

- *plain*: an address and strides say all that there is to say. It may be read directly.
- *dispatched*: only torch's dispatcher knows its values, as with a subclass, a lazy negation or a tensor of `vmap`.
  The call goes through an operator, whose implementation is handed plain tensors.
- *refused*: it has no strided elements on this device, as with a sparse tensor or one whose storage was freed.

Importing this module imports torch.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import call
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from .protocol import ALIGNMENT, Recogniser

USUAL_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_watched() -> bool:
    """Whether a dispatch mode, a tracer or a transform has to see the calls of this thread."""
    return bool(
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or (_is_torch_function_mode_enabled() and _is_traced_before_dispatch())
    )


def _is_traced_before_dispatch() -> bool:
    """`make_fx(pre_dispatch=True)` keeps its mode off the usual stack."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autodiff is at work. Neither understands an operator's own gradient."""
    if forward_ad._current_level >= 0:
        return True
    if not torch._C._are_functorch_transforms_active():
        return False
    return torch.compiler.is_compiling() or not _is_only_functionalized()


def _is_only_functionalized() -> bool:
    """`torch.func.functionalize` is the one transform that takes an operator, and no `autograd.Function`."""
    functorch = torch._C._functorch
    return all(level.key() == functorch.TransformType.Functionalize for level in functorch.get_interpreter_stack())


def _overrides_dispatch(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_plain_type(kind: Any) -> bool:
    """Whether this is a tensor type that overrides nothing, as the usual subclasses of `Parameter` do not."""
    if kind in USUAL_TYPES:
        return True
    if not hasattr(kind, "__torch_dispatch__") or _overrides_dispatch(kind):
        return False
    return kind.__torch_function__ is torch.nn.Parameter.__torch_function__


def _owns_memory(tensor: torch.Tensor) -> bool:
    """Whether its storage is meant to hold its elements. In wrappers and placeholders it is not."""
    return not (
        _overrides_dispatch(type(tensor))
        or tensor.is_meta
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or not torch._C._has_storage(tensor)
        or tensor._is_zerotensor()
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor that `check` accepts may be read through its address."""
    return is_plain_type(type(tensor)) and _owns_memory(tensor) and not tensor.is_neg() and not tensor.is_conj()


def layout_name(tensor: torch.Tensor) -> str | None:
    """What a tensor is, if its elements are not laid out by strides."""
    if tensor.is_nested:
        return "nested"
    if tensor.layout is not torch.strided:
        return str(tensor.layout).removeprefix("torch.").removeprefix("_")
    return None


def _span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last."""
    if not tensor.numel():
        return 0
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _check_storage(name: str, tensor: torch.Tensor) -> None:
    if not tensor.numel():
        return
    start = tensor.storage_offset() * tensor.element_size()
    needed = start + _span_bytes(tensor)
    held = tensor.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(
            f"{name} needs {needed} bytes of storage, but has {held}. "
            "It was freed or resized, as FSDP does to parameters between uses"
        )
    if tensor.data_ptr() == start:
        raise ValueError(f"{name} is a {type(tensor).__name__} with no memory behind its storage")


def is_dtensor(tensor: Any) -> bool:
    """Found out without importing `torch.distributed`."""
    return type(tensor) not in USUAL_TYPES and hasattr(tensor, "placements")


def check(name: str, tensor: torch.Tensor) -> None:
    """Raises if no route can read the tensor. Call it before applying any of torch's own operations to an argument."""
    if is_dtensor(tensor):
        raise ValueError(f"{name} is a DTensor, which cannot be used here: pass its to_local() or its full_tensor()")
    if layout := layout_name(tensor):
        raise ValueError(f"{name} must be a dense, strided tensor; got a {layout} one")
    # A trace has no memory to look at. The operator checks it when the graph runs.
    if torch.compiler.is_compiling() or _is_tracing():
        return
    if _owns_memory(tensor):
        _check_storage(name, tensor)
    elif torch._C._functorch.is_legacy_batchedtensor(tensor):
        raise ValueError(f"{name} is batched by is_grads_batched or vectorize=True: use torch.func.vmap or jacrev")


def check_shard(name: str, tensor: Any) -> None:
    """As `check`, for an argument that may be a DTensor."""
    check(name, tensor.to_local() if is_dtensor(tensor) else tensor)


def check_tensors(arrays: Mapping[str, Any], check_each: Callable[[str, Any], None] = check) -> None:
    """As `check`, for arguments by their names, which may be no tensors at all."""
    for name, array in arrays.items():
        if not isinstance(array, torch.Tensor):
            raise ValueError(f"{name} must be a torch tensor, got {type(array).__name__}")
        check_each(name, array)


def check_one_mesh(tensors: Mapping[str, Any]) -> None:
    """Beside a DTensor, a plain tensor may be the same on all ranks or each rank's own. Nothing says which."""
    distributed = [name for name, tensor in tensors.items() if is_dtensor(tensor)]
    if not distributed:
        return
    mesh = tensors[distributed[0]].device_mesh
    for name, tensor in tensors.items():
        if name not in distributed:
            raise ValueError(f"{distributed[0]} is a DTensor, so {name} must be one too; got {type(tensor).__name__}")
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} must be on the mesh of {distributed[0]}, {mesh}; got {tensor.device_mesh}")


def as_plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """For an operator's implementation, which is past the dispatcher: a plain tensor of the same values."""
    if is_plain(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        if tensor._is_zerotensor():
            return empty_like(tensor).zero_()
        _check_storage(name, tensor)
        plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return -plain if tensor.is_neg() else plain


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike torch's, it keeps every stride, since a layout is part of a fusion's contract."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _same_metadata(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Compares type, dispatch keys, dtype, device, `requires_grad`, shape and strides, as torch.compile's guards do.

    That is one call into C++, and several times quicker than asking each tensor from Python.
    """

    def guard(*guarded: torch.Tensor) -> Callable[..., bool]:
        return torch._C._dynamo.guards.TensorGuards(*guarded, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    together = guard(*tensors)
    if together(*tensors):
        return together
    # One guard turns down a tensor that is passed twice.
    apart = [guard(tensor) for tensor in tensors]
    return lambda *others: all(map(call, apart, others))


def recogniser(tensors: Sequence[torch.Tensor]) -> Recogniser:
    """The gate of the warm path, made from plain tensors. See `TensorAdapter.recogniser`."""
    same_metadata = _same_metadata(tensors)
    in_memory = [
        (index, tensor.element_size(), _span_bytes(tensor), tensor.data_ptr() % ALIGNMENT == 0)
        for index, tensor in enumerate(tensors)
        if tensor.numel()
    ]
    any_requires_grad = any(tensor.requires_grad for tensor in tensors)
    grad_was_enabled = torch.is_grad_enabled()

    def recognises(others: Sequence[torch.Tensor], heed_watchers: bool) -> bool:
        if (heed_watchers and is_watched()) or not same_metadata(*others):
            return False
        for index, element_size, span, aligned in in_memory:
            tensor = others[index]
            if tensor.untyped_storage().nbytes() < tensor.storage_offset() * element_size + span:
                return False
            if (tensor.data_ptr() % ALIGNMENT == 0) is not aligned:
                return False
        return not any_requires_grad or torch.is_grad_enabled() is grad_was_enabled

    return recognises
