"""torch over several ranks against one device, and rows from a user's own dispatcher."""

import re

import plain
import torch
from libraries import library
from oracle import F32
from processes import ROOT, python

import fusemm


def test_torch_ranks_match_one_device(where, tmp_path):
    sizes = (2, 4) if where == "cpu" else (1,)
    sources = "".join(path.read_text() for path in ROOT.glob("test/ranks*.py"))
    checks = re.findall(r"^def (check_\w+)", sources, re.MULTILINE)
    passed = re.findall(r"(check_\w+) passed on (\d)", python("test/ranks.py", where, tmp_path, *sizes))
    assert checks and sorted(passed) == sorted((check, str(size)) for check in checks for size in sizes)


def test_rows_that_another_dispatcher_sorted_and_padded_enter_mlp(where):
    """Each expert's rows are padded with zeros to a multiple of 16, in a buffer whose tail was never written."""
    arrays, _ = plain.inputs("moe", F32, (20,), 24, 16, bias=True)
    arrays["expert_ids"] %= 5
    tensors = {name: library(f"torch-{where}").array(array) for name, array in arrays.items()}
    leaves = [tensor.requires_grad_() for tensor in tensors.values() if tensor.is_floating_point()]
    x, ids, weights = (tensors.pop(name) for name in ("x", "expert_ids", "expert_weights"))

    experts, order = ids.flatten().long().sort(stable=True)
    tokens = order // ids.shape[1]
    counts = experts.bincount(minlength=5)
    padding = -counts % 16
    ends = (counts + padding).cumsum(0)
    places = torch.arange(len(order), device=where) + (padding.cumsum(0) - padding)[experts]
    buffer = x.new_full((ends[-1] + 9, x.shape[1]), torch.nan)
    buffer[: ends[-1]] = 0
    results = fusemm.mlp(buffer.index_copy(0, places, x[tokens]), **tensors, group_ends=ends)
    y = torch.zeros_like(x).index_add(0, tokens, results[places] * weights.flatten()[order, None])

    wanted = fusemm.moe(x, expert_ids=ids, expert_weights=weights, **tensors)
    assert not results[ends[-1] :].any()
    found, wanted = ([result.detach(), *torch.autograd.grad(result, leaves, x.cos())] for result in (y, wanted))
    for ours, theirs in zip(found, wanted, strict=True):
        plain.assert_close("padded", ours.cpu(), theirs.cpu(), 1e-4)
