"""The GEMMs of a Hugging Face model, from its config.json, fused and sharded as vLLM and SGLang do it."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jitgemm.deploy.checkpoint_scales import list_scale_kinds
from jitgemm.jit.progress import logger
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleFormat
from jitgemm.problem.shapes import (
    KernelFamily,
    MoeFamily,
    Shape,
    WarmRequest,
    apply_weight_layouts,
    parse_weight_layouts,
)

MAX_CONFIG_BYTES = 16 << 20

# Decoders with grouped-query or latent attention and gated MLPs. Others use the same keys for other layers.
MODEL_TYPES = frozenset(
    """
    cohere cohere2 deepseek_v2 deepseek_v3 deepseek_v32 gemma gemma2 gemma3_text glm4 glm4_moe glm4_moe_lite gpt_oss
    granite granitemoe kimi_k2 llama llama4_text minimax_m2 ministral ministral3 mistral mixtral olmo2 olmoe phi3 phimoe
    qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_moe qwen3_vl_moe_text qwen3_vl_text
    smollm3
    """.split()  # noqa: SIM905
)

# Transformers omits a value from a nested text_config when it equals the class's default.
_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_NESTED_DEFAULTS = {
    "llama": (4096, 11008, 32, None, None),
    "mistral": (4096, 14336, 32, 8, None),
    "qwen2": (4096, 22016, 32, 32, None),
    "qwen3": (4096, 22016, 32, 32, 128),
    "gemma": (3072, 24576, 16, 16, 256),
    "gemma2": (2304, 9216, 8, 4, 256),
    "gemma3_text": (2304, 9216, 8, 4, 256),
}
# The keys under which multimodal models nest their language model's config.
_TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' former key


class _UnknownLayersError(Exception):
    """The config is valid, but does not determine the weights' shapes."""


def model_shapes(
    path: str | os.PathLike[str],
    tp: int = 1,
    *,
    ep: int = 1,
    scales: str | None = None,
    add_unfused: bool = False,
    weight_layout: str | None = None,
) -> list[WarmRequest]:
    """One rank's shapes, for every M. `path` is a config.json or its directory; `scales` overrides the checkpoint's.

    `ep` ranks divide the routed experts among them. Where `tp` is larger, tp / ep ranks then shard each expert.
    With `add_unfused`, an unsharded model also gets its separate projections, which `nn.load_pretrained` runs.
    If the config does not determine the shapes, the result is the kernel family of each of its scale formats.
    A model with routed experts also gets the kernel family of `fused_moe`.
    `weight_layout` is as in `warm`. By default, block-scale shapes have both layouts, as the engine plugins require.
    """
    layouts = parse_weight_layouts(weight_layout)
    if min(tp, ep) < 1 or (tp > ep and tp % ep):
        raise ValueError(f"tp is {tp} and ep is {ep}; both must be at least 1, and an ep under tp must divide it")
    file = Path(path, "config.json") if Path(path).is_dir() else Path(path)
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist; pass a model's config.json or its local directory")
    try:
        configs = _list_nested_configs(_read_config(file))
        quantization = _get_quantization_config(configs)
        if not (quantization or any(config.get("model_type") or config.get("architectures") for config in configs)):
            raise ValueError("it is not a model's config: it has no model_type, architectures or quantization_config")
        scale_kinds = [scales] if scales else list_scale_kinds(quantization)
        try:
            fusions = (True, False) if add_unfused and tp == ep == 1 else (True,)
            decoder_config = _get_decoder_config(configs)
            models = [
                _ShardedModel(decoder_config, tp, ep, kind, is_fused) for kind in scale_kinds for is_fused in fusions
            ]
            shapes: list[Shape | KernelFamily] = [
                shape
                for model in models
                for shape in (*model.list_attention_shapes(), *model.list_feed_forward_shapes())
            ]
        except _UnknownLayersError as error:
            logger.warning(
                "jitgemm: %s: %s; selecting every kernel for %s scales", file, error, " and ".join(scale_kinds)
            )
            shapes = [*_select_kernel_families(configs[-1], scale_kinds, tp, ep)]
        shapes = list(dict.fromkeys(shapes))
        moe_families = [MoeFamily()] if _may_have_experts(configs[-1]) else []
        if layouts:
            return apply_weight_layouts([*shapes, *moe_families], layouts)
        block_shapes = [shape for shape in shapes if _get_scale_format(shape) is ScaleFormat.BLOCK]
        preshuffled = apply_weight_layouts([*block_shapes, *moe_families], ["preshuffled"]) if block_shapes else []
        return [*shapes, *moe_families, *preshuffled]
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _get_scale_format(shape: Shape | KernelFamily) -> ScaleFormat:
    return (shape if isinstance(shape, KernelFamily) else shape.make_problem(1)).scale_format


def _may_have_experts(config: dict[str, Any]) -> bool:
    """Architectures name the expert count in many ways, and a nested config omits it if it has the default value."""
    names = [str(config.get("model_type")), *(key for key, value in config.items() if value)]
    return any("expert" in name or "moe" in name for name in names)


def _read_config(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"its size exceeds the limit of {MAX_CONFIG_BYTES >> 20} MiB for a model's config")
    try:
        config = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError("it is not a model's config, which is a JSON object")
    return config


def _get_section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} is {section!r}; it must be a JSON object")
    return section


def _list_nested_configs(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The path from the top-level config to the language model's, which is last."""
    configs = [config]
    while nested := next(filter(None, (_get_section(configs[-1], key) for key in _TEXT_CONFIG_KEYS)), None):
        configs.append(nested)
    return configs


def _get_decoder_config(configs: list[dict[str, Any]]) -> dict[str, Any]:
    model_type = str(next(filter(None, (config.get("model_type") for config in reversed(configs))), None))
    if model_type not in MODEL_TYPES:
        raise _UnknownLayersError(f"the layers of model_type {model_type!r} are unknown")
    if len(configs) == 1:
        return configs[0]
    if model_type not in _NESTED_DEFAULTS and not configs[-2].get("text_config"):
        # Such models define their own config class, whose defaults for the omitted keys are unknown.
        raise _UnknownLayersError(f"the defaults of the nested {model_type!r} config are unknown")
    return dict(zip(_SIZE_KEYS, _NESTED_DEFAULTS.get(model_type, ()), strict=False)) | configs[-1]


def _get_quantization_config(configs: list[dict[str, Any]]) -> dict[str, Any]:
    return next(filter(None, (_get_section(config, key) for config in configs for key in _QUANTIZATION_KEYS)), {})


def _select_kernel_families(decoder: dict[str, Any], scale_kinds: list[str], tp: int, ep: int) -> list[KernelFamily]:
    """The families for an unknown architecture, of which only the conventionally named sizes can be checked."""
    families = [KernelFamily.from_scales(kind) for kind in scale_kinds]
    if KernelFamily(ScaleFormat.BLOCK) in families:
        for key, size in decoder.items():
            if not (isinstance(size, int) and size > 0 and key.endswith(("intermediate_size", "_rank", "hidden_size"))):
                continue
            rank_count = 1
            if key.endswith("intermediate_size"):
                rank_count = max(1, tp // ep) if key == "moe_intermediate_size" else tp
                _warn_if_block_is_split(key, size / rank_count, rank_count)
            if size <= SCALE_BLOCK * rank_count:  # a K of one block runs on the row-scaled kernels
                families.append(KernelFamily(ScaleFormat.ROW))
    return list(dict.fromkeys(families))


def _warn_if_block_is_split(dimension: str, shard_size: float, rank_count: int) -> None:
    if rank_count > 1 and shard_size % SCALE_BLOCK:
        logger.warning(
            "jitgemm: tensor parallelism over %d ranks splits a scale block: each shard of %s has size %g, which is "
            "not a multiple of %d, so some ranks would apply the wrong block scales. Use a smaller --tp, or --ep for "
            "routed experts",
            *(rank_count, dimension, shard_size, SCALE_BLOCK),
        )


def _compute_shard_size(total: int, description: str, rank_count: int) -> int:
    if total % rank_count:
        raise ValueError(
            f"its {total} {description} cannot be sharded across {rank_count} ranks; use a divisor of {total}"
        )
    return total // rank_count


@dataclass(frozen=True)
class _ShardedModel:
    config: dict[str, Any]
    tp: int
    ep: int
    scales: str
    is_fused: bool  # whether dense projections of the same input run as one GEMM

    def list_attention_shapes(self) -> Iterator[Shape]:
        hidden_size = self._get_required_size("hidden_size")
        total_head_count = self._get_required_size("num_attention_heads")
        head_count = _compute_shard_size(total_head_count, "attention heads", self.tp)
        if self._get_optional_size("kv_lora_rank"):
            yield from self._list_latent_attention_shapes(hidden_size, head_count)
            return
        head_dim = self._get_optional_size("head_dim") or hidden_size // total_head_count
        kv_head_count = self._get_optional_size("num_key_value_heads") or total_head_count
        self._check_shard("the query projection", head_count * head_dim, self.tp)
        kv_shard_count = min(self.tp, kv_head_count)
        # Key-value heads are replicated if there are fewer heads than ranks.
        kv_head_count = (
            1 if self.tp % kv_head_count == 0 else _compute_shard_size(kv_head_count, "key-value heads", self.tp)
        )
        self._check_shard("the key and value projections", kv_head_count * head_dim, kv_shard_count)
        yield from self._list_input_projections(head_count * head_dim, *[kv_head_count * head_dim] * 2)
        yield self._make_dense_shape(hidden_size, head_count * head_dim)

    def _list_latent_attention_shapes(self, hidden_size: int, head_count: int) -> Iterator[Shape]:
        q_rank, kv_rank = self._get_optional_size("q_lora_rank"), self._get_required_size("kv_lora_rank")
        nope_dim, rope_dim, value_dim = (
            self._get_required_size(f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v")
        )
        self._check_shard("the query projection", head_count * (nope_dim + rope_dim), self.tp)
        self._check_shard("the key-value projection", head_count * (nope_dim + value_dim), self.tp)
        self._check_shard("the output projection", head_count * value_dim, self.tp)
        yield from self._list_input_projections(q_rank, kv_rank + rope_dim)
        yield self._make_dense_shape(head_count * (nope_dim + rope_dim), q_rank or hidden_size)
        yield self._make_dense_shape(head_count * (nope_dim + value_dim), kv_rank)
        yield self._make_dense_shape(hidden_size, head_count * value_dim)
        # The indexer of sparse attention is replicated on every rank.
        if index_head_count := self._get_optional_size("index_n_heads"):
            yield self._make_dense_shape(index_head_count * self._get_required_size("index_head_dim"), q_rank)
            yield self._make_dense_shape(self._get_required_size("index_head_dim"), hidden_size)

    def list_feed_forward_shapes(self) -> Iterator[Shape]:
        expert_count = self._get_optional_size("n_routed_experts", "num_local_experts", "num_experts")
        llama4_mlp_size = self._get_optional_size("intermediate_size_mlp")
        if not expert_count or self._has_dense_layers():
            yield from self._list_mlp_shapes(llama4_mlp_size or self._get_required_size("intermediate_size"))
        if not expert_count:
            return
        expert_size = self._get_optional_size("moe_intermediate_size") or self._get_required_size("intermediate_size")
        shared_expert_count = 1 if llama4_mlp_size else self._get_optional_size("n_shared_experts")
        shared_size = self._get_optional_size("shared_expert_intermediate_size") or shared_expert_count * expert_size
        if shared_size:
            yield from self._list_mlp_shapes(shared_size)
        expert_tp = max(1, self.tp // self.ep)
        expert_size = _compute_shard_size(expert_size, "columns of an expert", expert_tp)
        self._check_shard("a routed expert", expert_size, expert_tp)
        expert_count = _compute_shard_size(expert_count, "experts", self.ep)
        for n, k in self._list_mlp_weight_sizes(expert_size):
            yield Shape(None, n, k, self.scales, "grouped", expert_count)

    def _has_dense_layers(self) -> bool:
        moe_layer_interval = self._get_optional_size(
            "decoder_sparse_step", "moe_layer_freq", "interleave_moe_layer_step"
        )
        lists_dense_layers = self.config.get("mlp_only_layers") or "dense" in str(self.config.get("mlp_layer_types"))
        return bool(moe_layer_interval > 1 or self._get_optional_size("first_k_dense_replace") or lists_dense_layers)

    def _list_mlp_shapes(self, intermediate_size: int) -> list[Shape]:
        intermediate_size = _compute_shard_size(intermediate_size, "columns of an MLP", self.tp)
        self._check_shard("an MLP", intermediate_size, self.tp)
        down_shape = self._make_dense_shape(self._get_required_size("hidden_size"), intermediate_size)
        return [*self._list_input_projections(intermediate_size, intermediate_size), down_shape]

    def _list_input_projections(self, *output_sizes: int) -> list[Shape]:
        sizes = [sum(output_sizes)] if self.is_fused else filter(None, output_sizes)
        return [self._make_dense_shape(n, self._get_required_size("hidden_size")) for n in sizes]

    def _check_shard(self, dimension: str, shard_size: int, rank_count: int) -> None:
        if KernelFamily.from_scales(self.scales).scale_format is ScaleFormat.BLOCK:
            _warn_if_block_is_split(dimension, shard_size, rank_count)

    def _list_mlp_weight_sizes(self, intermediate_size: int) -> list[tuple[int, int]]:
        hidden_size = self._get_required_size("hidden_size")
        return [(2 * intermediate_size, hidden_size), (hidden_size, intermediate_size)]

    def _make_dense_shape(self, n: int, k: int) -> Shape:
        return Shape(None, n, k, self.scales)

    def _get_required_size(self, key: str) -> int:
        if self.config.get(key) is None:
            raise _UnknownLayersError(f"{key} is missing")
        if not (size := self._get_optional_size(key)):
            raise ValueError(f"{key} is {self.config[key]!r}; it must be a positive integer")
        return size

    def _get_optional_size(self, *keys: str) -> int:
        """The value of the first key in `keys` that is set, or 0."""
        key = next((key for key in keys if self.config.get(key)), keys[0])
        digits = str(self.config.get(key) or 0).strip().removesuffix(".0")
        if not digits.isdecimal():
            raise ValueError(f"{key} is {self.config[key]!r}; it must be a positive integer")
        return int(digits)
