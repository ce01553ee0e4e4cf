"""A Hugging Face mixture-of-experts model on fusemm. With a checkpoint, pass the same argument to `from_pretrained`."""

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import fusemm

fusemm.torch.register_transformers()

device = "cuda" if torch.cuda.is_available() else "cpu"
config = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=64,
    moe_intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=8,
    num_experts_per_tok=2,
)
torch.manual_seed(0)
model = AutoModelForCausalLM.from_config(config, experts_implementation="fusemm").to(device)
prompt = torch.randint(256, (1, 8), device=device)

tokens = model.generate(prompt, max_new_tokens=8, do_sample=False)
model.set_experts_implementation("eager")
same = torch.equal(tokens, model.generate(prompt, max_new_tokens=8, do_sample=False))
print(f"generated {tokens[0, 8:].tolist()} on {device}; the same as eager: {same}")
raise SystemExit(int(not same))
