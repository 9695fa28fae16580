"""Fine-tunes a Hugging Face model with LoRA, over a bf16 base and over a frozen FP8 base, and prints both losses.

pip install transformers peft
python examples/fine_tune_lora.py [model name or directory]
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import jitgemm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The night ferry to Varnholm leaves from pier nine at a quarter past eleven. It carries forty cars, "
    "a bakery and one piano, and it never sails on a Tuesday."
)


def train_adapter(model, token_ids, step_count):
    """Return the model with a trained adapter, and the loss before each step."""
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=2e-3)
    losses = []
    for _ in range(step_count):
        loss = model(token_ids, labels=token_ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def main(name=MODEL, step_count=8):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    token_ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(device)
    bf16_base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, device_map=device)
    fp8_base = jitgemm.nn.load_pretrained(name, dtype=torch.bfloat16, device_map=device)

    _, bf16_losses = train_adapter(bf16_base, token_ids, step_count)
    model, fp8_losses = train_adapter(fp8_base, token_ids, step_count)
    for step, (bf16_loss, fp8_loss) in enumerate(zip(bf16_losses, fp8_losses, strict=True)):
        print(f"Step {step}: loss {bf16_loss:.2f} in bf16, {fp8_loss:.2f} in FP8")

    with torch.no_grad():
        merged = model.merge_and_unload()  # quantizes each sum of a weight and its adapter
        print(f"Merged into the FP8 weights: loss {merged(token_ids, labels=token_ids).loss:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
