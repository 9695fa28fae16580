"""Runs SGLang's models, loaders and plugin discovery on the CPU, without SGLang's compiled kernels."""

import os
from contextlib import contextmanager

os.environ.update(SGLANG_HOST_IP="127.0.0.1")

import torch
from engine_environment import DEVICE
from sglang.srt import distributed, runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.layers.quantization.quark.quark import QuarkConfig
from sglang.srt.model_loader import get_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models import qwen3, qwen3_moe
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

LOGGER_NAME = "sglang.plugins.jitgemm"


def start_engine(store_path, rank=0, rank_count=1):
    load_plugins()
    qwen3.get_rope = qwen3_moe.get_rope = lambda *_, **__: torch.nn.Identity()  # the real one needs a compiled kernel
    for config_class in (CompressedTensorsConfig, QuarkConfig):
        config_class._check_scheme_supported = lambda *_, **__: True  # it queries the GPU's compute capability
    standard.get_device = lambda: DEVICE.type
    create_group = parallel_state.init_model_parallel_group
    parallel_state.init_model_parallel_group = lambda *arguments, **options: create_group(
        *arguments, **options | {"use_pynccl": False, "use_custom_allreduce": False}
    )
    torch.distributed.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=rank_count)


@contextmanager
def load_model(directory, expert_parallel=False, **options):
    """Yield the model that SGLang's default loader builds from `directory`."""
    rank, rank_count = torch.distributed.get_rank(), torch.distributed.get_world_size()
    arguments = ServerArgs(
        model_path="dummy",  # SGLang then skips the defaults that it derives from the GPU
        device=DEVICE.type,
        tp_size=rank_count,
        ep_size=rank_count if expert_parallel else 1,
        **options,
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank))
    initialize_moe_config()
    initialize_fp8_gemm_config()
    distributed.init_distributed_environment(rank_count, rank, local_rank=rank, backend="gloo")
    distributed.initialize_model_parallel()
    try:
        config = ModelConfig(str(directory))
        with torch.no_grad():
            yield get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig(DEVICE.type))
    finally:
        distributed.destroy_model_parallel()


def run_mlp(model, x):
    mlp = model.model.layers[0].mlp
    result = mlp(x.to(DEVICE, copy=True))
    if hasattr(mlp, "experts") or not mlp.down_proj.reduce_results:  # the decoder layer would sum over the ranks
        torch.distributed.all_reduce(result)
    return result


def update_weights(model, weights):
    DefaultModelLoader.load_weights_and_postprocess(model, weights, DEVICE)
