"""`expert_parallel_moe` on the ranks that `ranks.py` starts, against `moe` on one device."""

from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import plain
import pytest
import torch
import torch.distributed as dist
from libraries import library
from oracle import BF16, F32
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn
from torch.utils.flop_counter import FlopCounterMode

import fusemm
from fusemm.layers.experts import MOE
from fusemm.torch import expert_parallel_moe

EXPERTS = 8
PER_TOKEN = ("x", "expert_ids", "expert_weights", "y")
ACTIVATION = {"activation": "gpt_oss"}


class Case:
    """The whole tensors, and this rank's shares of them."""

    def __init__(self, where, counts, reroute=lambda ids: ids, dtype=F32, width=48):
        arrays, _ = plain.inputs("moe", dtype, (sum(counts),), width, 24, experts=EXPERTS, bias=True, **ACTIVATION)
        arrays["expert_ids"] = reroute(arrays["expert_ids"])
        self.counts = counts
        self.whole = {name: library(f"torch-{where}").array(array) for name, array in arrays.items()}
        self.own = {name: self.share(name, tensor).clone() for name, tensor in self.whole.items()}

    def share(self, name, tensor):
        return (tensor.split(self.counts) if name in PER_TOKEN else tensor.chunk(len(self.counts)))[dist.get_rank()]

    def compare(self, found, tolerance=1e-4, reference=fusemm.moe):
        wanted = step(reference, self.whole)
        for name, tensor in found.items():
            plain.assert_close(name, tensor.float().cpu(), self.share(name, wanted[name]).float().cpu(), tolerance)


def step(function, tensors, **options):
    """The result and all gradients."""
    leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
    y = function(**leaves, **ACTIVATION, **options)
    y.backward(tensors["x"].cos())
    return {"y": y.detach()} | {name: x.grad for name, x in leaves.items() if x.requires_grad}


def evenly(tokens):
    return [tokens] * dist.get_world_size()


def unevenly():
    return {1: [70], 2: [0, 70], 4: [0, 70, 3, 40]}[dist.get_world_size()]


class Sent(NamedTuple):
    dtype: torch.dtype
    rows: list  # For each rank.
    row_bytes: int


@contextmanager
def traffic():
    """Lists each matrix that is sent after the ranks have met."""
    sent = []
    send = dist.all_to_all_single

    def record(target, source, received=None, rows=None, **options):
        if rows is not None:
            sent.append(Sent(source.dtype, rows, source.shape[1] * source.element_size()))
        return send(target, source, received, rows, **options)

    with mock.patch.object(dist, "all_to_all_single", record):
        yield sent


def check_uneven_loads(where):
    """They leave ranks, and chunks, with nothing to send or to do."""
    loads = [
        (evenly(33), lambda ids: ids, None),
        (unevenly(), lambda ids: ids, 4),
        (unevenly()[::-1], lambda ids: ids % 2, 2),
        (evenly(0), lambda ids: ids, 2),
    ]
    for counts, reroute, chunks in loads:
        case = Case(where, counts, reroute)
        case.compare(step(expert_parallel_moe, case.own, chunks=chunks))


def check_the_bytes_that_a_token_sends(where):
    """The figures of docs/scaling.md rest on these."""
    width, top_k, ranks = 160, 3, dist.get_world_size()
    case = Case(where, evenly(10), dtype=BF16, width=width)
    owners = [{expert * ranks // EXPERTS for expert in ids} for ids in case.own["expert_ids"].tolist()]
    rows = np.array([sum(rank in reached for reached in owners) for rank in range(ranks)])
    assert rows.sum() < ((case.own["expert_ids"] >= 0) & (case.own["expert_ids"] < EXPERTS)).sum()

    def sent_by(messages):
        return sum(np.array(message.rows) * message.row_bytes for message in messages)

    with traffic() as sent:
        case.compare(step(expert_parallel_moe, case.own), 2e-2)
    assert [message.row_bytes for message in sent] == [2 * width, 8 * top_k, 2 * width, 2 * width, 2 * width, 4 * top_k]
    assert (sent_by(sent[:2]) == rows * (2 * width + 8 * top_k)).all() and sent[3].rows == rows.tolist()
    arrived = torch.empty(ranks, dtype=torch.int64, device=where)
    dist.all_to_all_single(arrived, torch.tensor(rows, device=where))
    assert sent[2].rows == sent[4].rows == sent[5].rows == arrived.tolist()

    def in_fp8(tensors):
        quantized = {name: fusemm.quantize(tensors[name], "fp8_block") for name in ("w_up", "w_down")}
        return tensors | quantized | {"precision": "fp8", "x": tensors["x"].clone().requires_grad_()}

    own, whole = in_fp8(case.own), in_fp8(case.whole)
    with traffic() as sent:
        y = expert_parallel_moe(**own)
    assert (sent_by(sent[:2]) == rows * (width + 4 * 2 + 8 * top_k)).all() and sent[2].row_bytes == 2 * width
    wanted = fusemm.moe(**whole)
    for result in (y, wanted):
        result.sum().backward()
    # Rounding the tokens to FP8 in another way would show as several percent.
    for name, found, expected in (("y", y.detach(), wanted.detach()), ("x", own["x"].grad, whole["x"].grad)):
        plain.assert_close(name, found.float().cpu(), case.share(name, expected).float().cpu(), 6e-3)

    with torch.autocast(where, torch.bfloat16), traffic() as sent:
        case = Case(where, evenly(6))
        y = expert_parallel_moe(**case.own, **ACTIVATION)
    assert [message.dtype for message in sent] == [torch.bfloat16, torch.int32, torch.bfloat16]
    case.compare({"y": y}, 3e-2)


def check_chunks_travel_while_others_are_multiplied(where):
    events = []
    send = dist.all_to_all_single

    def start(*arguments, **options):
        work = send(*arguments, **options)
        if work is not None:
            events.append(+1)
            return mock.Mock(wait=lambda: (events.append(-1), work.wait()))

    def counting(function, arrays, *arguments):
        in_flight.append(sum(events))
        return function(arrays, *arguments)

    in_flight = []
    case = Case(where, evenly(8))
    passes = {name: partial(counting, getattr(MOE, name)) for name in ("run_forward", "run_backward")}
    with mock.patch.object(dist, "all_to_all_single", start), mock.patch.multiple(MOE, **passes):
        found = step(expert_parallel_moe, case.own, chunks=2)
    case.compare(found)
    assert in_flight == [2, 1, 1, 2] and sum(events) == 0  # The next chunk's matrices, then the last one's answer.

    # By default, only many rows make chunks.
    for rows, chunks in ((2048, 1), (4, 2 if len(case.counts) > 1 else 1)):
        case = Case(where, evenly(24 // len(case.counts)))  # Nine choices for each expert.
        with mock.patch("fusemm.torch.expert_parallel.meeting._ROWS_FOR_A_CHUNK", rows), traffic() as sent:
            expert_parallel_moe(**case.own)
        assert len(sent) == 3 * chunks


def check_buffers_pairs_and_leading_axes(where):
    case = Case(where, evenly(6))
    pair = [half.clone().requires_grad_() for half in case.own["w_up"].chunk(2, dim=1)]
    buffer = torch.ones_like(case.own["w_down"])
    batches = {name: case.own[name].unflatten(0, (2, 3)) for name in PER_TOKEN[:3]}
    changes = batches | {"w_up": pair, "w_down": case.own["w_down"].clone().requires_grad_()}
    y = expert_parallel_moe(**case.own | changes, **ACTIVATION, accumulate_grads={"w_down": buffer}, chunks=2)
    y.backward(batches["x"].cos())
    case.compare({"y": y.detach().flatten(0, 1), "w_up": torch.cat([w.grad for w in pair], 1), "w_down": buffer - 1})
    assert changes["w_down"].grad is None


def check_adapters_on_quantised_experts(where):
    case = Case(where, unevenly())
    source = torch.Generator().manual_seed(0)
    for name, shape in {"a_up": (3, 48), "b_up": (48, 3), "a_down": (2, 24), "b_down": (48, 2)}.items():
        case.whole[name] = torch.randn(EXPERTS, *shape, generator=source).to(where) / 4

    def adapted(function, a_up, b_up, a_down, b_down, w_up, w_down, **others):
        weights = {"w_up": fusemm.quantize(w_up.detach(), "int4", group_size=16), "w_down": w_down}
        return function(**weights, lora_up=(a_up, b_up), lora_down=(a_down, b_down), lora_scale=0.5, **others)

    own = {name: case.share(name, tensor) for name, tensor in case.whole.items()}
    found = step(partial(adapted, expert_parallel_moe), own, chunks=4)
    assert found.pop("w_up") is None
    case.compare(found, reference=partial(adapted, fusemm.moe))


def check_training_in_fp8(where):
    case = Case(where, unevenly(), dtype=BF16)
    copies = {"w_up": fusemm.fp8_copy(case.own["w_up"])}
    found = step(expert_parallel_moe, case.own, precision="fp8", fp8_copies=copies, chunks=2)
    reference = partial(fusemm.moe, precision="fp8")
    case.compare({"w_up": found.pop("w_up")}, 6e-2, reference)  # It is made from the rounded tokens.
    case.compare(found, 1e-2, reference)


def check_ranks_that_differ(where):
    is_first = dist.get_rank() == 0
    case = Case(where, evenly(6))
    own = case.own

    def layer(**changes):
        return expert_parallel_moe(**own | ACTIVATION | changes)

    # Only the first rank's tokens require grad, and it has a fourth choice, of no expert.
    leaves = {name: own[name].clone().requires_grad_() for name in (("w_up", "x") if is_first else ("w_up",))}
    wider = {name: torch.nn.functional.pad(own[name], (0, int(is_first)), value=-1) for name in PER_TOKEN[1:3]}
    gradients = torch.autograd.grad(layer(**leaves, **wider), [*leaves.values()], own["x"].cos())
    case.compare(dict(zip(leaves, gradients, strict=True)))

    distributed = DTensor.from_local(own["w_up"], init_device_mesh(where, (len(case.counts),)))
    spoilt = [
        ({"w_up": distributed}, r"w_up is a DTensor, .* pass its to_local\(\)"),
        ({"w_down": own["w_down"][..., 1:]}, "w_down shape mismatch"),
        ({"expert_ids": own["expert_ids"].float()}, "expert_ids dtype mismatch"),
        ({"x": None}, "x must be a tensor"),
        ({"chunks": 3}, "chunks must be"),
        ({"accumulate_grads": {"w": None}}, "accumulate_grads names"),
    ]
    for changes, message in spoilt:
        with pytest.raises(ValueError, match=message if is_first else r"ranks \[0\] were refused"):
            layer(**changes if is_first else {})
    if len(case.counts) > 1:
        fewer = {name: x[1:] for name, x in own.items() if name not in PER_TOKEN}
        apart = [(fewer, "number of experts"), ({"w_up": leaves["w_up"]}, "requires grad"), ({"chunks": 2}, "chunks")]
        for changes, message in apart:
            with pytest.raises(ValueError, match=f"ranks must agree on .*{message}"):
                layer(**changes if is_first else {})


def check_a_rank_that_fails_on_the_way_tells_the_others(where):
    case = Case(where, evenly(6))
    is_last = dist.get_rank() == len(case.counts) - 1
    for name in ("messages.unpack", "messages.pack", "layer.MOE.run_backward"):
        failing = mock.patch(f"fusemm.torch.expert_parallel.{name}", side_effect=torch.OutOfMemoryError("no memory"))
        message = "no memory" if is_last else "another rank failed"
        with failing if is_last else nullcontext(), pytest.raises(RuntimeError, match=message):
            step(expert_parallel_moe, case.own, chunks=2)
    case.compare(step(expert_parallel_moe, case.own))  # The group is still in step.


def check_checkpointing(where):
    """Recomputing ends with an exception inside the call, which is no failure to tell the others of."""
    case = Case(where, unevenly())
    policies = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE)
    selective = [partial(create_selective_checkpoint_contexts, lambda *_, p=p, **__: p) for p in policies]
    for contexts in (noop_context_fn, *selective):
        checkpointed = partial(checkpoint, expert_parallel_moe, use_reentrant=False, context_fn=contexts)
        with mock.patch("fusemm.torch.expert_parallel.meeting.refuse") as refuse:
            case.compare(step(checkpointed, case.own))
        refuse.assert_not_called()


def check_each_rank_counts_the_flops_of_its_own_tokens(where):
    case = Case(where, unevenly())
    with FlopCounterMode(display=False) as counter:
        found = step(expert_parallel_moe, case.own)
    case.compare(found)
    assert counter.get_total_flops() == 3 * 2 * case.own["expert_ids"].numel() * 48 * (3 * 24)


def check_it_compiles_as_one_graph(where):
    """Only the last rank compiles, which saves time and shows that it sends what the eager ones expect."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    layer = torch.compile(expert_parallel_moe, fullgraph=True, backend="aot_eager") if is_last else expert_parallel_moe
    for reroute in (lambda ids: ids, lambda ids: ids % 2):
        case = Case(where, unevenly(), reroute)
        with torch._dynamo.config.patch(recompile_limit=1):
            case.compare(step(layer, case.own, chunks=2))
    if dist.get_world_size() == 2:
        changes = {"w_down": case.own["w_down"][..., 1:]} if is_last else {}
        with pytest.raises(ValueError, match="w_down shape mismatch" if is_last else "were refused"):
            layer(**case.own | changes)
