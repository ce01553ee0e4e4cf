"""What each weight format saves and costs on a real model: its size, and how far its predictions move from bf16's.

    python samples/compare_formats.py [MODEL] [--formats int4 nvfp4] [--text FILE]

The default model is a download of 2.7 GB. On a GPU, the quantised model runs on fusemm's kernels. On a CPU, its weights
are dequantised and multiplied by torch in float32, which is faster than the host back end. Quantising the default model
there takes a few minutes for each format.
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusemm

FORMATS = ["fp8_block", "fp8_channel", "mxfp8", "nvfp4", "mxfp4", "int4"]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
parser.add_argument("--text", type=Path, default=Path(__file__).with_suffix(".txt"))
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
text = " ".join(arguments.text.read_text(encoding="utf-8").split())
tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids.to(device)


def in_float32(model):
    """The original model with the numbers that `model`'s weights stand for."""
    plain = copy.deepcopy(original)
    for name, parameter in model.named_parameters():
        plain.get_parameter(name).data = parameter.float().dequantize()
    return plain


@torch.no_grad()
def predict(model):
    """The log-probability of every possible next token, at each position of the text."""
    if device == "cpu":
        model = in_float32(model)
    return model(tokens, use_cache=False).logits[0, :-1].float().log_softmax(-1)


def report(name, model, predicted, expected):
    divergence = (expected.exp() * (expected - predicted)).sum(-1).mean()
    agreement = (predicted.argmax(-1) == expected.argmax(-1)).float().mean()
    perplexity = torch.nn.functional.nll_loss(predicted, tokens[0, 1:]).exp()
    if not divergence.isfinite():
        raise SystemExit(f"the predictions in {name} are not finite")
    size = model.get_memory_footprint() / 1e6
    print(f"| {name} | {size:,.0f} | {divergence:.4f} | {agreement:.1%} | {perplexity:.2f} |", flush=True)


print(f"{arguments.model}, {tokens.shape[1]} tokens, on {device}\n")
print("| Weights | Size, MB | KL divergence | Same best token | Perplexity |\n|---|---|---|---|---|")
expected = predict(original)
report("bf16", original, expected, expected)
for format in arguments.formats:
    quantized = fusemm.torch.patch(copy.deepcopy(original), weights=format)
    report(format, quantized, predict(quantized), expected)
