"""The models that `jitgemm bench layers` times."""

import pytest
import torch

from jitgemm.bench import layers
from jitgemm.errors import JitGemmError


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch's _scaled_mm may not support row scales on CPU")
@torch.inference_mode()
def test_prepare_layer_comparison_reports_errors_and_detects_incorrect_scale():
    torch.manual_seed(0)
    models, _ = layers.build_models(hidden_size=256, intermediate_size=896, kv_size=64)
    x = torch.randn(2, 256).bfloat16()
    errors = layers.prepare_layer_comparison(models, x).errors
    assert 0 < errors["bf16"] < errors["jitgemm"] == pytest.approx(errors["torch"], rel=0.2)
    models["jitgemm"][0].out.weight_scale.mul_(2)
    with pytest.raises(JitGemmError, match="rows exceed the tolerance"):
        layers.prepare_layer_comparison(models, x)
