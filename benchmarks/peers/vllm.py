"""vLLM's router, and its Triton and Marlin experts. Its kernels are called directly, which needs none of its engine.

Each function returns the call to time. Ids are int32, and the router's weights float32.
"""

import json
import math
import re
from pathlib import Path
from types import SimpleNamespace

import torch

import fusemm

from .padding import padded, padded_experts

# vLLM has tables of tuned tiles for few shapes, and takes its defaults for the rest. Another shape's can be faster.
TILES = ("default", "nearest table", "Qwen3's table")

_BLOCK = 128
_QWEN3 = (128, 768)  # Experts, and their width.


def route(logits, top_k: int):
    """Softmax, top-k and normalisation."""
    from vllm import _custom_ops as ops

    def run():
        weights = logits.new_empty(len(logits), top_k, dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        ops.topk_softmax(weights, ids, torch.empty_like(ids), logits, renormalize=True)
        return weights, ids

    return run


def _parts(weight, format: str):
    parts = fusemm.quantize(weight, format).parts()
    return parts["values"], parts["scales"]


def _tuned_tiles(folder: Path, experts: int, intermediate: int, tokens: int, fp8: bool) -> dict:
    """From the table, for any H100 or H200, that is nearest to this shape."""
    suffix = re.escape(",dtype=fp8_w8a8,block_shape=[128,128]" if fp8 else "")
    pattern = re.compile(rf"E=(\d+),N=(\d+),device_name=NVIDIA_H[12]00\w*{suffix}\.json")
    distances = {
        path: abs(math.log(int(match[1]) / experts)) + abs(math.log(int(match[2]) / intermediate))
        for path in sorted(folder.iterdir())
        if (match := pattern.fullmatch(path.name))
    }
    table = json.loads(min(distances, key=distances.get).read_text())
    return table[min(filter(str.isdigit, table), key=lambda rows: abs(int(rows) - tokens))]


def triton_moe(x, w_up, w_down, ids, weights, *, fp8: bool, tiles: str):
    """In bf16, or with weights in blocks of FP8. Tokens and activations are then quantised in each call."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    tokens, top_k = ids.shape
    width = x.shape[1]
    block = [_BLOCK, _BLOCK] if fp8 else None
    if fp8:
        x = padded(x, _BLOCK)
        up, down = (_parts(weight, "fp8_block") for weight in padded_experts(w_up, w_down, _BLOCK, _BLOCK))
    else:
        up, down = (w_up, None), (w_down, None)
    experts, hidden, intermediate = down[0].shape
    if tiles == "default":
        dtype = "fp8_w8a8" if fp8 else None
        config = fused_moe.get_default_config(tokens, experts, intermediate, hidden, top_k, dtype, block)
    else:
        shape = (experts, intermediate) if tiles == "nearest table" else _QWEN3
        config = _tuned_tiles(Path(fused_moe.__file__).with_name("configs"), *shape, tokens, fp8)

    def project(a, weight, order, factors=None):
        """The first projection reads each token once for every choice. The second applies the router's factors."""
        out = x.new_empty(tokens, top_k, weight[0].shape[1])
        fused_moe.invoke_fused_moe_triton_kernel(
            *(a[0], weight[0], out, a[1], weight[1], factors, *order),
            mul_routed_weight=factors is not None,
            top_k=top_k if factors is None else 1,
            config=config,
            compute_type=fused_moe.tl.bfloat16,
            use_fp8_w8a8=fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=block,
        )
        return out

    def activate(pre):
        if fp8:
            return ops.silu_and_mul_per_block_quant(pre, _BLOCK, torch.float8_e4m3fn)
        activated = x.new_empty(len(pre), intermediate)
        torch.ops._C.silu_and_mul(activated, pre)
        return activated, None

    def run():
        order = fused_moe._prepare_expert_assignment(ids, config, tokens, top_k, experts, None)
        a = per_token_group_quant_fp8(x, _BLOCK, use_ue8m0=False) if fp8 else (x, None)
        activated = activate(project(a, up, order).flatten(0, 1))
        y = torch.empty_like(x)
        ops.moe_sum(project(activated, down, order, weights), y)
        return y[:, :width]

    return run


def _for_marlin_int4(weight):
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    values, scales = _parts(weight, "int4")
    _, n, k = weight.shape
    no_permutation = weight.new_empty(0, dtype=torch.int32)
    values = marlin_utils_fp4._repack_marlin_experts(values, n, k, no_permutation, is_a_8bit=False)
    return values, marlin_utils.marlin_moe_permute_scales(scales.to(weight.dtype).mT, k, n, _BLOCK)


def marlin_moe(x, w_up, w_down, ids, weights, *, format: str):
    """bf16 tokens against "mxfp4" or "int4" weights, at sizes that are padded as vLLM pads them."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
    from vllm.scalar_type import scalar_types

    width = x.shape[1]
    x = padded(x, 256)
    both = padded_experts(w_up, w_down, 256, 128)
    if format == "int4":
        kind = scalar_types.uint4b8
        (up, up_scales), (down, down_scales) = map(_for_marlin_int4, both)
    else:
        kind = scalar_types.float4_e2m1f
        (up, up_scales), (down, down_scales) = (_parts(weight, format) for weight in both)
        up, down, up_scales, down_scales, _, _ = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
            SimpleNamespace(params_dtype=x.dtype), up, down, up_scales, down_scales, None, None
        )
    workspace = marlin_utils.marlin_make_workspace_new(x.device, max_blocks_per_sm=4)

    def run():
        y = torch.empty_like(x)
        operands = x, up, down, None, None, up_scales, down_scales, weights, ids, kind.id
        fused_marlin_moe(*operands, workspace=workspace, output=y, moe_sum=lambda rows, y, *_: ops.moe_sum(rows, y))
        return y[:, :width]

    return run
