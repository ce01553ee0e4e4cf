"""Calls under torch's dispatch modes, tracers and transforms, and derivatives that are right or refused."""

import io
import warnings
from functools import partial

import cases
import plain
import pytest
import torch
from libraries import library
from processes import python
from test_raw_kernels import square, square_on_host
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fusemm

SMALL = {"tokens": (8,), "hidden": 32, "inner": 32}


def layer_inputs(where, layer, **settings):
    return [library(f"torch-{where}").array(x) for x in plain.inputs(layer, **SMALL | settings)[0].values()]


def swiglu(a, b):
    return fusemm.gemm_swiglu_wrapper_sm100(a, b)["c_tensor"]


def squared(x):
    return square(torch.zeros_like(x), x, 1.5, thread_count=tuple(map(int, x.shape)))


def pulled(field, grid):
    return fusemm.pushpull.pull(field, grid, spline=1)


def rounded(w):
    return fusemm.dequantize(fusemm.quantize(w, "mxfp8"))


OWN_GATE = fusemm.Activation.from_formula(lambda gate, up: fusemm.formula.tanh(gate) * up)


def routed_block(x, router, w_up, w_down, a, b):
    """The router and most of the layers' options at once."""
    weights, ids = fusemm.route(fusemm.linear(x, router), 2, bias=router[:, 0].detach())
    copies = {"w_down": fusemm.fp8_copy(w_down)}
    options = {"activation": OWN_GATE, "lora_up": (None, (a, b)), "lora_scale": 0.5, "fp8_copies": copies}
    return fusemm.moe(x, w_up.chunk(2, 1), w_down, ids, weights, precision="fp8", **options)


def example(name, where):
    """A function of tensors, and its arguments."""
    if name in ("linear", "mlp", "moe"):
        return lambda *tensors: getattr(fusemm, name)(*tensors), layer_inputs(where, name)
    if name == "block":
        x, w_up, w_down, *_ = layer_inputs(where, "moe")
        return routed_block, [x, *(part.clone() for part in (x[:5], w_up, w_down, w_up[:, :4], w_down[..., :4]))]
    if name == "wrapper":
        arrays = cases.dense("gemm_swiglu", "bf16", m=8, n=64, k=32)[1]
        return swiglu, [library(f"torch-{where}").array(x) for x in arrays.values()]
    if name == "quantize":
        return rounded, layer_inputs(where, "linear")[1:]
    x = torch.linspace(1, 4, 12, device=where).view(6, 2)
    return (squared, [x]) if name == "kernel" else (pulled, [x, x[:, :1].contiguous()])


every_entry = pytest.mark.parametrize("name", ["linear", "moe", "block", "wrapper", "quantize", "kernel", "pull"])
differentiable = pytest.mark.parametrize("name", ["linear", "moe", "block", "kernel", "pull"])


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


@every_entry
def test_a_recorded_graph_computes_on_new_values(where, name):
    function, (first, *rest) = example(name, where)
    wanted = function(first * 2, *rest)
    graphs = [
        make_fx(Module(function))(first, *rest),
        make_fx(Module(function), pre_dispatch=True)(first, *rest),
        torch.export.export(Module(function), (first, *rest)).module(),
        torch.func.functionalize(function),
    ]
    if name in ("linear", "moe", "wrapper", "kernel"):
        with warnings.catch_warnings(action="ignore"):
            graphs.append(torch.jit.trace(function, (first, *rest), check_trace=False))
    for graph in graphs:
        assert torch.equal(graph(first * 2, *rest), wanted)


def test_an_exported_layer_is_saved_takes_any_batch_and_has_a_gradient(where):
    x, w = layer_inputs(where, "linear")
    shapes = (({0: torch.export.Dim("tokens")}, None),)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Module(fusemm.linear), (x, w), dynamic_shapes=shapes), file)
    file.seek(0)
    x = x[:5].requires_grad_()
    found, wanted = torch.export.load(file).module()(x, w), fusemm.linear(x, w)
    assert torch.equal(found, wanted)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, wanted)))


@every_entry
def test_meta_tensors_give_the_layout_of_the_result(name):
    function, tensors = example(name, "cpu")
    found, wanted = function(*(x.to("meta") for x in tensors)), function(*tensors)
    assert found.is_meta and (found.shape, found.stride(), found.dtype) == (wanted.shape, wanted.stride(), wanted.dtype)


def test_meta_tensors_are_checked():
    with pytest.raises(ValueError, match="w shape mismatch"):
        fusemm.linear(torch.ones(4, 32, device="meta"), torch.ones(16, 31, device="meta"))


@every_entry
def test_vmap_equals_a_loop(where, name):
    function, (first, *rest) = example(name, where)
    batch = torch.stack([first, first * 2, -first])
    found = torch.func.vmap(lambda x: function(x, *rest))(batch)
    assert torch.equal(found, torch.stack([function(x, *rest) for x in batch]))
    assert torch.func.vmap(lambda x: function(x, *rest))(batch[:0]).shape == found[:0].shape


@differentiable
def test_func_grad_and_its_vmap_equal_autograd(where, name):
    function, (first, *rest) = example(name, where)

    def loss(x):
        return function(x, *rest).float().square().sum()

    batch = torch.stack([first, first * 2])
    wanted = torch.stack([torch.autograd.grad(loss(x), x)[0] for x in (x.clone().requires_grad_() for x in batch)])
    torch.testing.assert_close(torch.func.grad(loss)(first), wanted[0])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(batch), wanted)
    through_vmap = torch.func.vmap(loss)(batch.requires_grad_()).sum()
    torch.testing.assert_close(torch.autograd.grad(through_vmap, batch)[0], wanted)


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
@differentiable
def test_selective_checkpointing_decides_about_the_call(where, name, policy):
    function, (first, *rest) = example(name, where)
    asked = []

    def choose(context, op, *args, **kwargs):
        asked.append(op.namespace)
        return policy if op.namespace == "fusemm" else CheckpointPolicy.PREFER_RECOMPUTE

    def loss(x):
        return function(x, *rest).float().square().sum()

    first.requires_grad_()
    contexts = partial(create_selective_checkpoint_contexts, choose)
    found = torch.autograd.grad(checkpoint(loss, first, use_reentrant=False, context_fn=contexts), first)
    assert "fusemm" in asked
    torch.testing.assert_close(found, torch.autograd.grad(loss(first), first))


@pytest.mark.parametrize(
    ("name", "forward"),
    [("linear", 2 * 8 * 32 * 32), ("mlp", 2 * 8 * 32 * 96), ("moe", 2 * 24 * 32 * 96), ("wrapper", 2 * 8 * 64 * 32)],
)
def test_flops_are_counted_forward_and_backward(where, name, forward):
    function, tensors = example(name, where)
    with FlopCounterMode(display=False) as counter:
        function(*tensors)
    assert counter.get_total_flops() == forward
    if name != "wrapper":
        with FlopCounterMode(display=False) as counter:
            function(*(x.requires_grad_(x.is_floating_point()) for x in tensors)).sum().backward()
        assert counter.get_total_flops() == 3 * forward


def test_the_router_and_the_modules_run_under_the_flop_counter(where):
    block = fusemm.torch.MoE(32, 16, 4, 2, device=where)
    with FlopCounterMode(display=False) as counter:
        block(torch.ones(8, 32, device=where, requires_grad=True)).sum().backward()
    assert counter.get_total_flops() == 3 * (2 * 8 * 32 * 4 + 2 * 16 * 32 * 48)


def test_adapters_compile_once_for_any_number_of_tokens(where):
    def layer(x, w, a, b):
        clamped = fusemm.Activation("swiglu", limit=2.0)
        return fusemm.linear(x, w, activation=clamped, lora=(a, b))

    x, w = layer_inputs(where, "linear")
    rest = (w, w[:3].float(), w[:, :3].float())
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for tokens in (x, x[:5].clone()):
            assert torch.equal(compiled(tokens, *rest), layer(tokens, *rest))


def test_quantize_compiles_in_one_graph(where):
    torch.compiler.reset()

    def layer(x, w, group_ends):
        return fusemm.linear(x, fusemm.quantize(w, "mxfp8"), group_ends=group_ends)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for depth, second in ((64, 1), (64, 3), (128, 3)):
        x = torch.ones(2, depth, dtype=torch.bfloat16, device=where)
        w = x.new_ones(2, 32, depth)
        w[1] = second
        assert compiled(x, w, torch.tensor([1, 2], device=where))[:, 0].tolist() == [depth, depth * second]


def test_a_wrapper_runs_between_compiled_graphs(where):
    torch.compiler.reset()
    _, (a, b) = example("wrapper", where)
    compiled = torch.compile(lambda a, b: swiglu(a * 2, b) + 1, backend="eager")
    assert torch.equal(compiled(a, b), swiglu(a * 2, b) + 1)


def test_writing_an_output_bumps_its_version(where):
    _, (a, b) = example("wrapper", where)
    ab12, c, *_ = fusemm.gemm_swiglu_wrapper_sm100(a, b)
    fusion = fusemm.GemmSwigluSm100(a, b, ab12, c)
    fusion.compile()
    x, y = torch.ones(2, 6, 2, device=where).unbind()
    for written, write in (
        (c, lambda: fusion.execute(a, b, ab12, c)),
        (y, lambda: square(y, x, 1.5, thread_count=(6, 2))),
    ):
        loss = (written * torch.ones_like(written, requires_grad=True)).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@differentiable
def test_second_order_is_refused(where, name):
    function, (first, *rest) = example(name, where)
    for tensor in (first, *rest[:1]):
        tensor.requires_grad_()
    total = function(first, *rest).sum()
    (slope,) = torch.autograd.grad(total, first, create_graph=True)  # The incoming gradient is a constant.
    with pytest.raises(NotImplementedError, match="second-order"):
        (total + slope.square().sum()).backward()
    gradient = torch.func.grad(lambda x: function(x, *rest).square().sum())
    with pytest.raises(NotImplementedError, match="second-order"):
        torch.func.grad(lambda x: gradient(x).sum())(first.detach())


@pytest.mark.parametrize("name", ["linear", "moe", "wrapper", "kernel", "pull"])
def test_forward_mode_is_refused(where, name):
    function, (first, *rest) = example(name, where)
    wanted = function(first, *rest)
    with forward_ad.dual_level():
        assert torch.equal(function(first, *rest), wanted)  # No tangent reaches this call.
        with pytest.raises(NotImplementedError, match="forward-mode"):
            function(forward_ad.make_dual(first, torch.ones_like(first)), *rest)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: function(x, *rest), (first,), (first,))


def test_a_fusion_says_that_it_gives_no_gradient(where):
    _, (a, b) = example("wrapper", where)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*requires grad")
        wanted = swiglu(a, b.requires_grad_())
    with pytest.warns(UserWarning, match="b_tensor requires grad") as told:
        found = swiglu(a, b)
    assert torch.equal(found, wanted) and not found.requires_grad and told[0].filename == __file__
    with pytest.raises(NotImplementedError, match="not differentiable"):
        torch.func.grad(lambda a: swiglu(a, b).sum() + a.sum())(a)


def test_a_gradient_that_a_users_backward_lacks_is_refused():
    def add(at, y, x, other):
        y[at] = x[at] + other[at]

    def backward(at, grad_x, grad_y):
        grad_x[at] = grad_y[at]

    kernel = fusemm.kernel(add, outputs=["y"], host=lambda y, x, other: square_on_host(y, x, 1))
    kernel.backward(backward, host=lambda grad_x, grad_y: grad_x.fill(7))
    x, other = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    total = kernel(torch.zeros(3), x, other, thread_count=3).sum()
    assert torch.autograd.grad(total, x, retain_graph=True)[0].tolist() == [7] * 3
    with pytest.raises(NotImplementedError, match="other requires grad"):
        total.backward()


class Accumulating:
    """Four rows of ones, so that each pass adds 4 to every element of the weight's gradient."""

    def __init__(self, where):
        self.x = torch.ones(4, 32, dtype=torch.bfloat16, device=where, requires_grad=True)
        self.w = self.x.new_ones(16, 32, requires_grad=True)
        self.buffer = torch.zeros(16, 32, device=where)

    def loss(self, x=None, w=None):
        x, w = self.x if x is None else x, self.w if w is None else w
        return fusemm.linear(x, w, accumulate_grads={"w": self.buffer}).sum()

    def added(self):
        assert self.w.grad is None
        (value,) = self.buffer.unique().tolist()
        self.buffer.zero_()
        return value


@pytest.mark.parametrize("view", [False, True])
def test_a_buffer_gets_what_grad_would_in_each_kind_of_pass(where, view):
    case = Accumulating(where)
    loss = case.loss(w=case.w[:] if view else None)
    torch.autograd.grad(loss, case.x, retain_graph=True)
    loss.backward(inputs=[case.x], retain_graph=True)
    assert (torch.autograd.grad(loss, case.w, retain_graph=True)[0] == 4).all()
    assert case.added() == 0
    loss.backward(inputs=[case.w], retain_graph=True)
    assert case.added() == 4
    with FlopCounterMode(display=False):
        loss.backward()
    assert case.added() == 4


def test_a_buffer_gets_what_the_weights_hooks_return(where):
    case = Accumulating(where)
    loss = case.loss() + case.loss()
    case.w.register_hook(lambda grad: grad * 3)
    for _ in range(2):
        loss.backward(retain_graph=True)
        assert case.added() == 24


def test_the_buffer_is_the_one_given_at_the_call(where):
    case = Accumulating(where)
    buffers = {"w": case.buffer}
    loss = fusemm.linear(case.x, case.w, accumulate_grads=buffers).sum()
    buffers["w"] = torch.zeros_like(case.buffer)
    loss.backward()
    assert case.added() == 4 and not buffers["w"].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing_a_buffer_is_added_to_once_before_the_hooks(where, reentrant):
    """Data-parallel wrappers start their reduction from such a hook."""
    case, seen = Accumulating(where), []
    case.w.register_post_accumulate_grad_hook(lambda _: seen.append(case.buffer[0, 0].item()))
    for _ in range(3):
        checkpoint(case.loss, case.x, use_reentrant=reentrant).backward()
    assert seen == [4, 8, 12] and case.added() == 12 and (case.x.grad == 48).all()


def test_a_fresh_process_counts_its_first_call_and_loads_an_exported_program(tmp_path):
    x, w = layer_inputs("cpu", "linear")
    program = torch.export.export(Module(lambda x, w: fusemm.linear(x, fusemm.quantize(w, "mxfp8"))), (x, w))
    torch.export.save(program, tmp_path / "layer.pt2")
    torch.save((x, w, program.module()(x, w)), tmp_path / "tensors.pt")
    script = """if True:
        import torch, fusemm
        from torch.utils.flop_counter import FlopCounterMode
        x, w, y = torch.load("tensors.pt")
        with FlopCounterMode(display=False) as counter:
            fusemm.linear(x, w)
        assert counter.get_total_flops() == 2 * 8 * 32 * 32
        import fusemm.torch
        assert torch.equal(torch.export.load("layer.pt2").module()(x, w), y)"""
    python("-c", script, cwd=tmp_path)
