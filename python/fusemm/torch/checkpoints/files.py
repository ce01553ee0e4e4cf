"""A checkpoint's safetensors files: what their headers list, which tensors make up one weight, and reading them."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from ...formats.format import Shape

UNUSED = "unused"  # The role of what only matters for quantising activations, which stay in 16 bits.

# By what follows the name of a module, as in `q_proj.weight_scale`.
_ROLES = {
    "weight": "values",
    "weight_packed": "values",
    "qweight": "values",
    "weight_scale": "scales",
    "weight_scale_inv": "scales",  # It multiplies, despite its name.
    "scale": "scales",
    "scales": "scales",
    "weight_zero_point": "zero_points",
    "qzeros": "zero_points",
    "weight_scale_2": "multiplier",
    "weight_global_scale": "divisor",
    "weight_shape": "shape",
    "g_idx": "group_index",
    "weight_g_idx": "group_index",
    "pre_quant_scale": "input_factors",  # No layout expects it, so it is refused.
    "input_scale": UNUSED,
    "input_global_scale": UNUSED,
    "input_zero_point": UNUSED,
    "activation_scale": UNUSED,
}
# By what follows the name of a stack of experts, as in `experts.down_proj_blocks`.
_STACK_ROLES = _ROLES | {"blocks": "values", "scale_inv": "scales"}
_STACK_NAME = re.compile(r"(.*_proj)(?:_(\w+))?")
_ORDINARY_NAMES = ("scale", "scales")  # Plain modules have parameters of these names too.

_WIDE_DTYPES = ("F64", "F32", "F16", "BF16")
_BITS_IN_DTYPE = re.compile(r"\d+")


class Header(NamedTuple):
    """What a file says of a tensor."""

    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        bits = _BITS_IN_DTYPE.search(self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Files:
    """The tensors of all shards, by key."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.headers: dict[str, Header] = {}
        self._file_of: dict[str, Any] = {}
        self._open_files = contextlib.ExitStack()
        for path in paths:
            # Not mapped: pages of the file would stay resident beside the stacks that are copied from them.
            file = self._open_files.enter_context(safe_open(path, framework="pt", backend="pread"))
            for key in file.keys():  # noqa: SIM118  It is no dictionary.
                entry = file.get_slice(key)
                self.headers[key] = Header(entry.get_dtype(), tuple(entry.get_shape()))
                self._file_of[key] = file

    def read(self, key: str, device: Any) -> torch.Tensor:
        """One tensor, as it is stored."""
        return self._file_of[key].get_tensor(key).to(device)

    def close(self) -> None:
        """Closes every file."""
        self._open_files.close()


class StoredWeight(NamedTuple):
    """The tensors that stand for one weight."""

    name: str  # The key that it would have in a 16-bit checkpoint.
    keys: dict[str, str]  # By role.
    unused: list[str]
    is_quantized: bool


def _name_and_role(key: str) -> tuple[str, str] | None:
    module, _, last = key.rpartition(".")
    if last in _ROLES:
        return f"{module}.weight", _ROLES[last]
    stack = _STACK_NAME.fullmatch(key)
    if stack and stack[2] is None:
        return key, "values"
    if stack and stack[2] in _STACK_ROLES:
        return stack[1], _STACK_ROLES[stack[2]]
    return None


def stored_weights(headers: dict[str, Header], model_keys: Container[str]) -> list[StoredWeight]:
    """Groups the keys by weight. A key that the model has itself is never taken for a scale."""
    members: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key in headers:
        found = _name_and_role(key)
        if found and (key == found[0] or key not in model_keys):
            members[found[0]].append((found[1], key))

    weights = []
    for name, roles_and_keys in members.items():
        keys: dict[str, str] = {}
        for role, key in roles_and_keys:
            if role != UNUSED and keys.setdefault(role, key) != key:
                raise ValueError(f"the checkpoint has both {keys[role]} and {key}, and only one can be meant")
        unused = [key for role, key in roles_and_keys if role == UNUSED]
        weights.append(StoredWeight(name, keys, unused, _is_quantized(keys, headers)))
    return weights


def _is_quantized(keys: dict[str, str], headers: dict[str, Header]) -> bool:
    """Narrow values without scales count, and so do scales without narrow values: either is then refused."""
    if "values" in keys and headers[keys["values"]].dtype not in _WIDE_DTYPES:
        return True
    return "scales" in keys and keys["scales"].rpartition(".")[2] not in _ORDINARY_NAMES
