"""Benchmarks a few layers of a Qwen3-30B-A3B-sized Transformers model, converted by jitgemm and in bf16."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jitgemm.bench.results import Measurement
from jitgemm.nn import convert
from jitgemm.problem.shapes import MoeShape
from jitgemm.runtime.timing import measure_wall_time

LAYER_COUNT = 4
CONTEXT_LENGTH = 4096  # the tokens of the prefill, and the size of the decode step's key-value cache
QWEN3_30B_A3B: dict[str, Any] = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
_PASS_COUNT = 5
_MAX_MEDIAN_ERROR = 0.3  # of a token's last hidden state; rounding changes some routings, so the maximum is large


def build_models(device: str, layer_count: int = LAYER_COUNT, **sizes: Any) -> dict[str, Any]:
    """Return two decoders with the same random weights, and no output head, by implementation name."""
    import transformers

    config = transformers.Qwen3MoeConfig(**(QWEN3_30B_A3B | sizes), num_hidden_layers=layer_count, vocab_size=1024)
    torch.manual_seed(0)
    with torch.device(device):
        bf16_model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    return {"jitgemm": convert(copy.deepcopy(bf16_model), scales="block"), "bf16": bf16_model}


def bind_prefill(model: Any, token_count: int) -> Callable[[], torch.Tensor]:
    input_ids = torch.arange(token_count, device=model.device)[None] % model.config.vocab_size
    # The mask is explicit, because Transformers would otherwise inspect the positions on the host.
    mask = torch.ones_like(input_ids)
    return lambda: model(input_ids, attention_mask=mask, use_cache=False).last_hidden_state


def bind_decode_step(model: Any, context_length: int) -> Callable[[], torch.Tensor]:
    """One token of one sequence, which attends to a static cache. Each call takes the next position of the cache."""
    import transformers

    cache = transformers.StaticCache(config=model.config, max_cache_len=context_length)
    input_ids = torch.ones(1, 1, dtype=torch.long, device=model.device)
    mask = torch.ones(1, 1, 1, context_length, dtype=torch.bool, device=model.device)
    return lambda: model(input_ids, attention_mask=mask, position_ids=input_ids, past_key_values=cache)[0]


def check_outputs(models: dict[str, Any], token_count: int) -> None:
    result, expected = (bind_prefill(models[name], token_count)()[0].float() for name in ("jitgemm", "bf16"))
    if not (error := ((result - expected).norm(dim=1) / expected.norm(dim=1)).median()) <= _MAX_MEDIAN_ERROR:
        raise AssertionError(f"the converted model differs from the bf16 model by {error:.3g} in the median token")


@torch.inference_mode()
def measure_moe_model() -> Iterator[Measurement]:
    models = build_models("cuda")
    config = models["bf16"].config
    check_outputs(models, 256)
    for step, token_count, mode, bind_step in (
        ("decode", 1, "eager", bind_decode_step),
        ("decode", 1, "in a graph", bind_decode_step),
        ("prefill", CONTEXT_LENGTH, "eager", bind_prefill),
    ):
        calls: dict[str, Callable[[], object]] = {}
        for name, model in models.items():
            (call := bind_step(model, CONTEXT_LENGTH))()
            calls[name] = _GraphReplay(call) if mode == "in a graph" else call
        times = measure_wall_time({name: [call] for name, call in calls.items()}, calls_per_sample=_PASS_COUNT)
        sizes = config.moe_intermediate_size, config.hidden_size, config.num_experts
        shape = MoeShape(token_count, *sizes, "block", config.num_experts_per_tok)
        yield Measurement(
            f"{step}, {mode}", shape, times, name=f"{LAYER_COUNT} Qwen3-30B-A3B layers, M = {token_count}"
        )


class _GraphReplay:
    def __init__(self, call: Callable[[], object]) -> None:
        self.call, self.graph = call, torch.cuda.CUDAGraph()  # `call` owns the inputs, which the graph only points to
        with torch.cuda.graph(self.graph):
            call()

    def __call__(self) -> None:
        self.graph.replay()
