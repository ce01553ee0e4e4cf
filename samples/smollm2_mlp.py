"""One MLP layer of SmolLM2-135M-Instruct: its gate/up projection and SwiGLU as one kernel, from torch and from JAX.

    python samples/smollm2_mlp.py [layer.pt]

The layer is downloaded. If a file is named, it is kept there, for a machine with a GPU but no network.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with torch here.

import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

import fusemm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 5


def download():
    """The layer's gate and up weights, and what reaches it when the model reads a sentence."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    seen = []
    mlp = model.model.layers[LAYER].mlp
    mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    text = "A fused kernel keeps its intermediate values in registers, and so moves far less memory."
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt"))
    return {"x": seen[0], "gate_proj.weight": mlp.gate_proj.weight.data, "up_proj.weight": mlp.up_proj.weight.data}


path = Path(sys.argv[1]) if len(sys.argv) > 1 else None
layer = torch.load(path) if path and path.exists() else download()
if path and not path.exists():
    torch.save(layer, path)

device = "cuda" if torch.cuda.is_available() and jax.default_backend() == "gpu" else "cpu"
x, gate, up = (tensor.to(device) for tensor in layer.values())

# The model's own module, stopped before its down projection.
mlp = LlamaMLP(LlamaConfig(hidden_size=gate.shape[1], intermediate_size=len(gate), num_attention_heads=1))
mlp.gate_proj.weight.data = gate
mlp.up_proj.weight.data = up
mlp.down_proj = torch.nn.Identity()
expected = mlp(x).detach().float()

# This fusion wants up and gate in alternate blocks of 32 rows. `fusemm.linear` would take them as they are.
b = torch.stack([up.unflatten(0, (-1, 32)), gate.unflatten(0, (-1, 32))], 1).flatten(0, 2)
from_torch = fusemm.gemm_swiglu_wrapper_sm100(x, b, c_dtype=torch.bfloat16)["c_tensor"].float()
fused = jax.jit(lambda x, b: fusemm.gemm_swiglu_jax_sm100(x, b, c_dtype="bfloat16")[1])
from_jax = np.float32(fused(jax.numpy.from_dlpack(x), jax.numpy.from_dlpack(b)))

error = ((from_torch - expected).norm() / expected.norm()).item()
identical = np.array_equal(from_torch.cpu().numpy().view(np.uint32), from_jax.view(np.uint32))
print(f"{MODEL}, layer {LAYER}, on {torch.cuda.get_device_name() if device == 'cuda' else 'the host back end'}")
print(f"relative difference from the model's own bf16 result: {error:.2e}; torch and JAX bit-identical: {identical}")
raise SystemExit(int(not (error < 1e-2 and identical)))
