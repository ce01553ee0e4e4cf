"""Torch tensors that are more, or less, than an address and strides. Each maker takes a plain one to imitate."""

import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only


class Boxed(torch.Tensor):
    """Has no memory of its own, like a quantised weight of torchao."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype, device=inner.device
        )
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, op, kinds, args=(), kwargs=None):
        return op(*tree_map_only(cls, lambda box: box.inner, args), **(kwargs or {}))


class Sealed(Boxed):
    """Stays what it is through torch's own operators, and knows no others."""

    @classmethod
    def __torch_dispatch__(cls, op, kinds, args=(), kwargs=None):
        if op.namespace != "aten":
            raise NotImplementedError(op)
        return tree_map_only(torch.Tensor, cls, super().__torch_dispatch__(op, kinds, args, kwargs))


class Tagged(torch.Tensor):
    """Has only the default `__torch_function__`."""


class OwnParameter(torch.nn.Parameter):
    """As serving libraries define them."""


def copy(tensor):
    """With the same strides, and of any dtype."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def negated(tensor):
    return torch._neg_view(copy(tensor).neg_()) if tensor.element_size() > 1 else Boxed(tensor)


def zero(tensor):
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    zeros = torch._efficientzerotensor(count, dtype=tensor.dtype, device=tensor.device)
    return zeros.as_strided(tensor.shape, tensor.stride())


def resized(tensor, share):
    tensor = copy(tensor)
    tensor.untyped_storage().resize_(int(tensor.nbytes * share))
    return tensor


def nested(tensor):
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor([torch.zeros(tensor.shape[1:], device=tensor.device)] * 2)


def compressed(tensor):
    with warnings.catch_warnings(action="ignore"):
        return torch.eye(2, device=tensor.device).to_sparse_csr()


def distributed(tensor):
    return DTensor.from_local(torch.zeros(tensor.shape), init_device_mesh("cpu", (1,)), [Replicate()])


@contextmanager
def process_group():
    """Of one rank, with no transport."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


# These hold the values of the tensor that they imitate.
READABLE = {
    "wrapper": Boxed,
    "collective": AsyncCollectiveTensor,
    "subclass": lambda tensor: tensor.as_subclass(Tagged),
    "parameter": lambda tensor: OwnParameter(tensor, requires_grad=False),
    "negated": negated,
}
# These have none that could be read. With each, a word that its refusal must hold.
UNREADABLE = {
    "freed": (lambda tensor: resized(tensor, 0), "storage"),
    "shrunk": (lambda tensor: resized(tensor, 0.5), "storage"),
    "sparse": (lambda tensor: torch.zeros(tensor.shape, device=tensor.device).to_sparse(), "sparse"),
    "compressed": (compressed, "sparse"),
    "nested": (nested, "nested"),
    "mkldnn": (lambda tensor: torch.zeros(tensor.shape[:4]).to_mkldnn(), "mkldnn"),
    "dtensor": (distributed, "DTensor"),
}
