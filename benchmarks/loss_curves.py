"""Trains one small MoE language model in bf16 and with precision="fp8", and draws both curves of its loss.

Both runs start from the same weights and see the same batches of bytes. It writes loss_curves.json and loss_curves.png.
"""

import argparse
import json
import math
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import fusemm

PRECISIONS = {"bf16": None, 'precision="fp8"': "fp8"}
_BYTES = 256
_EXPERTS = 8
_TOP_K = 2
_HEAD_WIDTH = 64
_BALANCING = 0.01
_LEARNING_RATE = 2e-3
_LAST_STEPS = 0.1  # The share of them whose mean is the final loss.


class Block(nn.Module):
    """Attention, and then experts."""

    def __init__(self, width: int, precision: str | None) -> None:
        super().__init__()
        self.precision = precision
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.experts_norm = nn.LayerNorm(width)
        self.router = nn.Linear(width, _EXPERTS, bias=False)
        self.w_up = nn.Parameter(torch.randn(_EXPERTS, 2 * width, width) * width**-0.5)
        self.w_down = nn.Parameter(torch.randn(_EXPERTS, width, width) * width**-0.5)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Also returns how unevenly the experts are loaded."""
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.attention_out(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        tokens = self.experts_norm(x)
        scores = self.router(tokens).float().softmax(-1)
        weights, ids = scores.topk(_TOP_K)
        loads = torch.zeros_like(scores).scatter_(-1, ids, 1 / _TOP_K).mean((0, 1))
        y = fusemm.moe(tokens, self.w_up, self.w_down, ids, weights, precision=self.precision)
        return x + y, _EXPERTS * (loads * scores.mean((0, 1))).sum()


class Model(nn.Module):
    """Predicts each next byte."""

    def __init__(self, width: int, layers: int, context: int, precision: str | None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BYTES, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.ModuleList(Block(width, precision) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _BYTES))

    def forward(self, text: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss in nats a byte, and the experts' imbalance."""
        x = self.embedding(text[:, :-1]) + self.positions
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        return cross_entropy(self.head(x).flatten(0, 1).float(), text[:, 1:].flatten()), sum(imbalances)


def pythons_own_text() -> bytes:
    """Its language reference, and the top-level modules of its library: 5 MB, which a default run reads about once."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(topics.values()).encode() + b"".join(path.read_bytes() for path in modules)


def train(text: bytes, precision: str | None, args: argparse.Namespace) -> list[float]:
    """The loss of each step, before that step learns from its batch."""
    torch.manual_seed(args.seed)
    model = Model(args.width, args.layers, args.context, precision).to(args.device)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(args.device).unfold(0, args.context + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, betas=(0.9, 0.95), fused=True)

    def warm_up_and_decay(step: int) -> float:
        return min(20 * (step + 1) / args.steps, 1) * math.cos(math.pi / 2 * step / args.steps) ** 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)
    losses = []
    for starts in torch.randint(len(windows), (args.steps, args.batch)).to(args.device):
        with torch.autocast(args.device, torch.bfloat16):
            loss, imbalance = model(windows[starts].long())
        (loss + _BALANCING * imbalance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def final_loss(curve: list[float]) -> float:
    last = curve[-math.ceil(_LAST_STEPS * len(curve)) :]
    return sum(last) / len(last)


def draw(curves: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    losses, gap = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    for (name, curve), width in zip(curves.items(), (2.0, 0.6), strict=True):  # The second would hide the first.
        losses.plot(curve, linewidth=width, label=f"{name}, ending at {final_loss(curve):.4f}")
    losses.set(title=title, ylabel="loss, nats a byte")
    losses.legend(frameon=False)
    gap.plot([100 * (narrow / plain - 1) for plain, narrow in zip(*curves.values(), strict=True)], "k", linewidth=0.5)
    gap.set(xlabel="step", ylabel="FP8 above bf16, %")
    gap.grid(axis="y")
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loss_curves", description=__doc__)
    parser.add_argument("--text", type=Path, help="any file; by default Python's own reference and library")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("out"))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    sizes = {"steps": 1000, "batch": 32, "context": 128, "width": 512, "layers": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{default} by default")
    args = parser.parse_args(arguments)
    if min(getattr(args, name) for name in sizes) < 1 or args.width % _HEAD_WIDTH:
        parser.error(f"sizes must be positive, and --width a multiple of {_HEAD_WIDTH}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU: pass --device cpu, with smaller sizes")
    if args.text and not args.text.is_file():
        parser.error(f"--text must be a file, got {args.text}")
    text = args.text.read_bytes() if args.text else pythons_own_text()
    if len(text) <= args.context:
        parser.error(f"--text has {len(text)} bytes, and must be longer than --context")

    curves = {name: train(text, precision, args) for name, precision in PRECISIONS.items()}
    device = torch.cuda.get_device_name() if args.device == "cuda" else "the host back end"
    args.out.mkdir(parents=True, exist_ok=True)
    record = {"device": device, "seed": args.seed, **{name: getattr(args, name) for name in sizes}, "curves": curves}
    (args.out / "loss_curves.json").write_text(json.dumps(record) + "\n")
    draw(
        curves,
        f"{args.layers} layers of {_EXPERTS} experts, {args.width} wide, on {device}",
        args.out / "loss_curves.png",
    )
    plain, narrow = map(final_loss, curves.values())
    print(f"final loss: {plain:.4f} in bf16, {narrow:.4f} in FP8, {narrow / plain - 1:+.2%}")


if __name__ == "__main__":
    main()
