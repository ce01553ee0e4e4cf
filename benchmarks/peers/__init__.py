"""Other projects' kernels, each called at its best on Hopper. None is a dependency, so each is imported when first run.

Weights come in bf16 and laid out as for `fusemm.moe`. Padding and repacking them happens once, outside the timed call.
"""

from importlib.util import find_spec

MODULES = {
    "QuACK": "quack",
    "SonicMoE": "sonicmoe",
    "DeepGEMM": "deep_gemm",
    "vLLM": "vllm",
    "triton_kernels": "triton_kernels",
    "cuDNN frontend": "cudnn",
}


def is_installed(peer: str) -> bool:
    return find_spec(MODULES[peer]) is not None
