"""`moe` over a process group, as a layer whose two passes send and receive.

To autograd and to `torch.compile` each pass is one operator. So every rank runs the same collectives in the same order,
whichever gradients it asks for, and whether it is compiled or not.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...engine import torch_rules
from ...engine.arguments import describe
from ...engine.torch_operator import declared_program
from ...formats.dtypes import WIDE, dtype_name
from ...layers import torch_ops
from ...layers.api import check_choices
from ...layers.experts import MOE
from ...layers.layer import Layer, Options, Result, Results, Shapes, gradient_name
from ...layers.torch_ops import Tensors
from ...program.steps import Program
from ...tensor_adapter import torch_gate
from ...tensor_adapter.protocol import row_major_strides
from . import meeting, messages
from .gradients import ParameterGradients
from .meeting import MAX_CHUNKS, Plan, Terms
from .messages import Addresses
from .relay import Message, Relay

TOLD = "The other ranks of the group know of this error."  # A note on it, so that they are not told twice.
_PER_TOKEN = ("x", "expert_ids", "expert_weights")
_CHUNK_MARK = "@"  # Between the name of a saved array and the number of its chunk.
_ARRIVED = ("arrived_tokens", "arrived_words")


class Exchange(NamedTuple):
    """What `Options.exchange` holds."""

    group_name: str  # Empty for the default group.
    chunks: int  # Zero leaves the choice to the meeting.
    wants_token_gradients: bool

    @property
    def group(self) -> Any:
        """The process group."""
        return dist.distributed_c10d._resolve_process_group(self.group_name) if self.group_name else None


def _saved_name(name: str, chunk: int) -> str:
    return f"{name}{_CHUNK_MARK}{chunk}"


def _without_saved(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if _CHUNK_MARK not in name and name != "plan"}


def _results(shapes: Shapes, options: Options, save: bool) -> Results:
    """What is saved has as many rows as arrive, which None stands for. A chunk that is not used saves no rows."""
    results = MOE.results(shapes, options, save)
    y = results.pop("y")
    if not save:
        return {"y": y}
    of_chunk = {name: Result((None, *result.shape[1:]), result.dtype) for name, result in results.items()}
    of_chunk["arrived_tokens"] = Result((None,), "uint8" if options.precision else "")
    of_chunk["arrived_words"] = Result((None,), "int32")
    saved = {_saved_name(name, chunk): result for chunk in range(MAX_CHUNKS) for name, result in of_chunk.items()}
    return {"y": y, "plan": Result((None,), "int64"), **saved}


def _shapes(tensors: Mapping[str, torch.Tensor]) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _empty(result: Result, rows: Any, like: torch.Tensor) -> torch.Tensor:
    shape = tuple(rows if extent is None else extent for extent in result.shape)
    return torch_ops.empty_result(result._replace(shape=shape), like)


class _Pass:
    """What both passes know of a call."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], options: Options) -> None:
        self.tensors = tensors
        self.x = tensors["x"]
        self.exchange = Exchange(*options.exchange)
        self.ranks = dist.get_world_size(self.exchange.group)
        self.experts = tensors["w_up"].shape[0]
        self.is_fp8 = bool(options.precision)
        self.options = options._replace(exchange=())  # Those of the layer on this rank.
        self.addresses = Addresses(tensors["expert_ids"], self.experts, self.ranks)

    def chunks(self, plan: Plan) -> list[tuple[slice, messages.Selection]]:
        """Each chunk's tokens, and the rows that it sends."""
        slices = messages.chunk_slices(len(self.x), len(plan.legs))
        return [
            (tokens, self.addresses.selection(tokens, sum(leg.sent)))
            for tokens, leg in zip(slices, plan.legs, strict=True)
        ]

    def relay(self, plan: Plan) -> Relay:
        return Relay(plan.legs, self.exchange.group, self.x.device)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _checked_terms(tensors: Mapping[str, torch.Tensor], options: Options, save: bool) -> Terms:
    """Finds whatever the layer would refuse, with no launch, while the other ranks can still be told."""
    exchange = Exchange(*options.exchange)
    for name in _PER_TOKEN:
        torch_gate.check(name, tensors[name])
    x, ids, weights = (tensors[name] for name in _PER_TOKEN)
    check_choices(x, ids, weights)
    if x.device != meeting.message_device(x, exchange.group):
        raise ValueError(f"x is on {x.device}, from where the process group cannot send")
    # Without tokens, one remembered program serves batches of every size.
    described, _ = describe({**tensors, **{name: tensors[name][:0] for name in _PER_TOKEN}})
    declared_program(MOE.forward, described | {"options": options, "save": save}, True)
    return Terms(
        accepted=1,
        experts=tensors["w_up"].shape[0],
        width_in=x.shape[1],
        width_out=options.weight_sizes(_shapes(tensors), "w_down")[0],
        dtype=WIDE.index(dtype_name(x.dtype)),
        is_fp8=int(bool(options.precision)),
        chunks=exchange.chunks,
        has_backward=int(save),
        wants_token_gradients=int(exchange.wants_token_gradients),
        top_k=ids.shape[1],
        choices=ids.numel(),
    )


def _forward(tensors: Mapping[str, torch.Tensor], options: Options, save: bool) -> Tensors:
    group = Exchange(*options.exchange).group
    try:
        terms = _checked_terms(tensors, options, save)
        p = _Pass(tensors, options)
        counts = p.addresses.counts()
    except Exception:
        meeting.refuse(tensors["x"], group)
        raise
    plan = meeting.meet(terms, counts, group)
    chunks = p.chunks(plan)
    results = {"plan": plan.as_tensor()} if save else {}

    def pack(chunk: int) -> Message:
        tokens, selection = chunks[chunk]
        ids = p.addresses.choices(tokens, selection, plan.top_k)
        return messages.pack(p.x[tokens], ids, tensors["expert_weights"][tokens], selection, p.is_fp8)

    def work(chunk: int, arrived: Message) -> Message:
        choices, per_choice = messages.unpack(arrived, plan.top_k, plan.legs[chunk].choices, p.x.dtype)
        made = MOE.run_forward({**tensors, **per_choice}, p.options, save)
        answer = choices.sum_by_row(made.pop("y"))
        if save:
            made |= {name: matrix.flatten() for name, matrix in zip(_ARRIVED, arrived, strict=True)}
            results.update({_saved_name(name, chunk): tensor for name, tensor in made.items()})
        return [answer]

    form = messages.message_form(p.x, plan.top_k, p.is_fp8)
    answers = p.relay(plan).run(pack, work, form, [(terms.width_out, p.x.dtype)])
    results["y"] = _joined(
        [selection.sum_by_row(rows) for (_, selection), (rows,) in zip(chunks, answers, strict=True)]
    )
    declared = _results(_shapes(tensors), options, save)
    return {name: results[name] if name in results else _empty(result, 0, p.x) for name, result in declared.items()}


def _backward(tensors: Mapping[str, torch.Tensor], options: Options, wanted: tuple[str, ...]) -> Tensors:
    p = _Pass(tensors, options)
    plan = Plan.from_tensor(tensors["plan"], p.ranks)
    chunks = p.chunks(plan)
    grad = tensors["grad"]
    given = _without_saved(tensors)
    parameters = ParameterGradients(tensors, wanted, len(chunks))
    returned = ("x", "expert_weights") if plan.returns_token_gradients else ()
    form = messages.message_form(p.x, plan.top_k, p.is_fp8)

    def pack(chunk: int) -> Message:
        tokens, selection = chunks[chunk]
        torch_gate.check("grad", grad)
        return [selection.rows_of(grad[tokens])]

    def work(chunk: int, arrived: Message) -> Message:
        suffix = _saved_name("", chunk)
        saved = {name.removesuffix(suffix): tensor for name, tensor in tensors.items() if name.endswith(suffix)}
        leg = plan.legs[chunk]
        message = [
            saved.pop(name).view(sum(leg.received), width) for name, (width, _) in zip(_ARRIVED, form, strict=True)
        ]
        choices, per_choice = messages.unpack(message, plan.top_k, leg.choices, p.x.dtype)
        arrays = {**given, **saved, **per_choice, **parameters.buffers(), "grad": choices.rows_of(arrived[0])}
        gradients = MOE.run_backward(arrays, p.options, (*returned, *parameters.wanted))
        parameters.add(gradients)
        if not returned:
            return []
        of_tokens, of_weights = (gradients[gradient_name(name)] for name in returned)
        return [choices.sum_by_row(of_tokens), choices.into_slots(of_weights)]

    back = [(p.x.shape[1], p.x.dtype), (plan.top_k, torch.float32)] if returned else []
    answers = p.relay(plan).run(pack, work, [(grad.shape[1], grad.dtype)], back)
    gradients = parameters.totals()
    for index, name in enumerate(returned):
        if name in wanted:
            sums = [selection.sum_by_row(answer[index]) for (_, selection), answer in zip(chunks, answers, strict=True)]
            own_columns = _joined(sums)[:, : tensors[name].shape[1]]  # Another rank's tokens may have more choices.
            gradients[gradient_name(name)] = own_columns.to(tensors[name].dtype).contiguous()
    return gradients


class _ExpertParallel(Layer):
    """It has the inputs of `moe`, and that layer's definitions to check and count with."""

    def __init__(self) -> None:
        vars(self).update(vars(MOE), name="expert_parallel_moe", results=_results)

    def run_forward(self, arrays: Mapping[str, Any], options: Options, save: bool) -> Tensors:
        try:
            return _forward(arrays, options, save)
        except Exception as error:
            error.add_note(TOLD)
            raise

    def run_backward(self, arrays: Mapping[str, Any], options: Options, wanted: tuple[str, ...]) -> Tensors:
        return _backward(arrays, options, wanted)


EXPERT_PARALLEL = _ExpertParallel()


class _Operators(torch_ops.Operators):
    def fake_forward(self, tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
        """It checks nothing: when the graph runs, the other ranks can be told what is wrong."""
        named, request = torch_ops.unpack(tensors, settings)
        results = _results(_shapes(named), request.options, request.save)
        x = named["x"]
        y = _empty(results.pop("y"), None, x)
        new_size = torch.library.get_ctx().new_dynamic_size
        on_host = x.new_empty(0, device="cpu")
        return [y, *(_empty(result, new_size(), on_host if name == "plan" else x) for name, result in results.items())]

    def backward_program(self, tensors: list[torch.Tensor], *settings: Any) -> Program:
        """As in the forward pass, each rank counts the work on its own tokens, wherever that is done."""
        named, request = torch_ops.unpack([*map(torch_rules.estimate, tensors)], settings)
        given: dict[str, Any] = _without_saved(named)
        x = given["x"]
        for name, (shape, dtype) in MOE.results(_shapes(given), request.options, True).items():
            if name != "y":
                given[name] = x._replace(dtype=dtype or x.dtype, shape=shape, strides=row_major_strides(shape))
        return declared_program(MOE.backward, given | {"options": request.options, "wanted": request.wanted}, True)


_Operators(EXPERT_PARALLEL, tags=[torch.Tag.cudagraph_unsafe])
# Other ranks wait for this one, even if it has no use for its results.
torch.fx.node.has_side_effect(torch.ops.fusemm.expert_parallel_moe.default)
