"""Fine-tunes a model's experts with LoRA, once with plain peft and once through fusemm, and compares the losses.

    python samples/finetune_lora.py [MODEL] [--steps 8] [--tokens 512] [--weights mxfp4] [--text FILE]

The default model is a download of 2.7 GB. It needs transformers and peft. On a CPU, fusemm runs its slow reference
back end, so take few steps and tokens there.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusemm

# How far apart the losses may be, as a share of the first. The runs round differently, and then some routers disagree.
TOLERANCE = 0.03


def adapted(name, device):
    """The model with the same new adapters each time."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    return get_peft_model(model, config).to(device)


def train(model, tokens, steps, rate):
    """The loss before each step."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    model.train()
    losses = []
    for _ in range(steps):
        torch.manual_seed(0)  # The same dropout in both runs.
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rate", type=float, default=2e-4)
    parser.add_argument("--weights", help="a format for fusemm's frozen experts; its losses then start higher")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("compare_formats.txt"))
    arguments = parser.parse_args()
    if arguments.steps < 2 or arguments.tokens < 2:
        parser.error("--steps and --tokens must be at least 2")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(arguments.text.read_text(encoding="utf-8").split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids
    tokens = tokens[:, : arguments.tokens].to(device)
    schedule = (tokens, arguments.steps, arguments.rate)

    # peft adds each adapter into a copy of the weight. In bf16, that sum would round off much of a small update.
    theirs = train(adapted(arguments.model, device).float(), *schedule)
    ours = train(fusemm.torch.patch(adapted(arguments.model, device), weights=arguments.weights), *schedule)

    print(f"{arguments.model}, {tokens.shape[1]} tokens, on {device}\n")
    print("| Step | peft, float32 | fusemm, bf16 |\n|---|---|---|")
    for step, (plain, fused) in enumerate(zip(theirs, ours, strict=True)):
        print(f"| {step} | {plain:.4f} | {fused:.4f} |")
    if not ours[-1] < ours[0]:
        raise SystemExit("the loss did not fall")
    follows = all(abs(plain - fused) <= TOLERANCE * theirs[0] for plain, fused in zip(theirs, ours, strict=True))
    if not follows and arguments.weights is None:
        raise SystemExit("the loss does not follow peft's")


if __name__ == "__main__":
    main()
