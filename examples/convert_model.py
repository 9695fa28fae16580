"""Converts a Hugging Face model to FP8, compares its perplexity with bf16's, and generates text.

pip install transformers
python examples/convert_model.py [model name or directory]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jitgemm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """\
A lighthouse has one job, which is to be seen. For centuries that meant a fire on a cliff, fed through the night by \
someone who could not afford to fall asleep. Most of the light went up into the sky or back over the land, where it \
was of no use to anyone. Mirrors helped a little. The real change came with a lens made of many rings of glass, each \
cut at its own angle, which gathered the light of a single lamp and sent it out in a narrow beam across the water.

Bread needs only flour, water, salt and time. The yeast feeds on sugars in the flour and gives off a gas, which is \
trapped by the dough and makes it rise. A slow rise in a cool room gives more flavour than a quick one in a warm \
kitchen. When the loaf goes into the oven it swells for the last time, and then the crust sets and begins to brown. \
It is ready when it sounds hollow, but it should be left to cool before it is cut.

Computers store most numbers with a fixed count of digits, so nearly every result has to be rounded. The error of one \
step is tiny, but a long calculation has millions of steps, and the errors can add up. Using fewer digits saves \
memory and time. The skill lies in knowing which parts of a calculation can bear the loss and which cannot.

The train left the station a few minutes after six. She found a seat by the window, put her bag on the floor, and \
watched the houses give way to fields. It had rained all week, and the river had spread over the low ground on both \
sides. By the time they reached the coast it was dark, and she had still not decided what she would say.
"""


def load_model(name=MODEL, device="cpu"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return model.to(device), AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def compute_perplexity(model, tokenizer):
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(model.device)
    return model(tokens, labels=tokens).loss.exp().item()


def generate_answer(model, tokenizer, question, max_new_tokens=32):
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    tokens = model.generate(**prompt, max_new_tokens=max_new_tokens, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    model, tokenizer = load_model(*sys.argv[1:2], device="cuda" if torch.cuda.is_available() else "cpu")
    before = compute_perplexity(model, tokenizer)

    jitgemm.nn.convert(model)

    after = compute_perplexity(model, tokenizer)
    print(f"Converted {sum(isinstance(layer, jitgemm.nn.Linear) for layer in model.modules())} layers.")
    print(f"Perplexity: {before:.2f} in bf16, {after:.2f} in FP8 ({after / before - 1:+.1%}).")
    print(generate_answer(model, tokenizer, "What is the capital of France?"))
