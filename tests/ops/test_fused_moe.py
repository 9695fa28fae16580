"""`fused_moe` on every backend, against float64."""

import pytest
import torch
from gemm_helpers import to_column_major
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_helpers import assert_rows_match, check_layer, compute_expected, make_layer, make_routing, run_layer
from torch.profiler import ProfilerActivity, profile

import jitgemm
from jitgemm.runtime.moe import _warn_weight_copy
from jitgemm.tensors.moe import MoeArguments

TOKEN_COUNTS = (1, 11)  # on Hopper, one token takes the unsorted kernels


@pytest.mark.parametrize("routing", ["even", "skewed", "repeated", "empty"])
@pytest.mark.parametrize("tokens", [1, 37])
def test_fused_moe_matches_float64_for_each_routing(device, routing, tokens):
    check_layer(make_layer(device, tokens, experts=6, top_k=3, routing=routing))


@pytest.mark.parametrize("scales", ["float", "tensor", "row", "block"])
@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_fused_moe_supports_scale_kind_and_unaligned_sizes(device, scales, tokens):
    check_layer(make_layer(device, tokens, top_k=3, hidden=272, inner=208, scales=scales, has_biases=True))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swigluoai"])
def test_fused_moe_applies_activation(device, activation):
    layer = make_layer(device, tokens=17, has_biases=True, dtype=torch.float16)
    check_layer(layer._replace(x=layer.x * 4), activation=activation)  # large enough for the clamp at 7


@pytest.mark.parametrize("inner", [128, 133, 138])
@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_fused_moe_reads_interleaved_gate_and_up_rows(device, inner, tokens):
    check_layer(make_layer(device, tokens, top_k=3, inner=inner, has_biases=True), activation="swigluoai_interleaved")


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_fused_moe_distinguishes_gelu_from_its_approximation(device, activation):
    layer = make_layer(device, has_biases=True)
    layer.gate_up_bias[:, :128] = -3.5  # the two functions differ by 25% at -3.5
    check_layer(layer._replace(x=layer.x / 16, down_bias=None), activation=activation)


@pytest.mark.parametrize(("hidden", "inner"), [(1, 1), (130, 7), (64, 200), (100, 130)])
@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_fused_moe_supports_sizes_that_need_padded_copies(device, hidden, inner, tokens):
    layer = make_layer(device, tokens, top_k=3, hidden=hidden, inner=inner, scales="row")
    check_layer(layer)
    assert run_layer(layer).is_contiguous()


@pytest.mark.parametrize("has_out", [False, True])
def test_fused_moe_copies_operands_without_torch_and_shares_plan(kernel_device, has_out):
    for tokens in (17, 18, 23):
        layer = make_layer(kernel_device, tokens, hidden=100, inner=24, scales="row")
        buffer = torch.full((tokens, 103), 7.0, dtype=layer.x.dtype, device=kernel_device)
        layer = layer._replace(w_down=to_column_major(layer.w_down), out=buffer[:, 1:101] if has_out else None)
        expected, plan_count = compute_expected(layer), jitgemm.stats().plans
        assert_rows_match(run_layer(layer), expected)
        assert jitgemm.stats().plans - plan_count == (tokens == 17)
        assert (buffer[:, 0] == 7).all() and (buffer[:, 101:] == 7).all()

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run_layer(layer)
    assert "aten::copy_" not in {event.name for event in profiler.events()}


@pytest.mark.parametrize("name", ["x", "out"])
def test_fused_moe_supports_column_major_rows_that_need_padding(device, name):
    layer = make_layer(device, hidden=100, inner=24, scales="row")
    layer = layer._replace(**{name: to_column_major(layer.x)})
    result = run_layer(layer)
    assert layer.out is None or result is layer.out
    assert_rows_match(result, compute_expected(layer))


def test_fused_moe_warns_once_about_copied_weight(kernel_device, caplog):
    _warn_weight_copy.cache_clear()
    for tokens in 2, 3:
        run_layer(make_layer(kernel_device, tokens, hidden=64, inner=24))
    assert caplog.text.count("copies w_down of shape [4, 64, 24]") == 1


def test_fused_moe_supports_1024_experts_and_several_sort_workgroups(device):
    layer = make_layer(device, tokens=140, experts=1024, top_k=8, hidden=16, inner=16, scales="tensor")
    layer.topk_ids.copy_(make_routing("random", 140, 32, 8) * 33)  # few experts, up to index 1023
    check_layer(layer)


@pytest.mark.parametrize("top_k", [1, 10, 11, 33])
def test_fused_moe_sums_every_slot(device, top_k):
    check_layer(make_layer(device, tokens=1, top_k=top_k, hidden=64, inner=32, routing="even"))


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [2, 11])
def test_fused_moe_ignores_out_of_range_ids_and_their_weights(device, id_dtype, tokens):
    layer, limits = make_layer(device, tokens, top_k=4), torch.iinfo(id_dtype)
    invalid_ids = [-1, 4, limits.max, limits.min, *([2**32 + 1] if id_dtype == torch.int64 else [1024])]
    ids = layer.topk_ids.to(id_dtype)
    ids.view(-1)[:5] = torch.tensor(invalid_ids, dtype=id_dtype)
    layer.topk_weights.view(-1)[:5] = torch.nan
    check_layer(layer._replace(topk_ids=ids))


@pytest.mark.parametrize("map_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [2, 11])
def test_fused_moe_maps_global_ids_through_expert_map(device, map_dtype, tokens):
    expert_map = torch.tensor([2, -1, 0, 4, -7, 3, 1, torch.iinfo(map_dtype).max], dtype=map_dtype, device=device)
    layer = make_layer(device, tokens, top_k=4)
    ids = make_routing("even", tokens, 10, 4).to(device) - 1  # from -1 to 8
    check_layer(layer._replace(topk_ids=ids, expert_map=expert_map))


def test_fused_moe_reads_strided_and_16_bit_arguments(device):
    layer = make_layer(device, has_biases=True)

    def pad_rows(tensor, column_count):
        padded = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + column_count)
        return padded[..., column_count:].copy_(tensor)

    zero_copy_layer = layer._replace(
        x=pad_rows(layer.x, 8),
        w_gate_up=pad_rows(layer.w_gate_up, 256),
        w_down=layer.w_down[:1].expand(4, -1, -1),
        gate_up_scale=layer.gate_up_scale.mT.contiguous().mT,
        down_bias=layer.down_bias.T.contiguous().T,
        topk_weights=layer.topk_weights.bfloat16(),
    )
    check_layer(zero_copy_layer)
    copied_layer = layer._replace(
        x=pad_rows(layer.x, 1),
        w_down=layer.w_down.mT.contiguous().mT,
        down_scale=layer.down_scale.bfloat16(),
        topk_weights=pad_rows(layer.topk_weights.half(), 3),
        topk_ids=pad_rows(layer.topk_ids, 1),
        out=torch.empty_like(layer.x.T.contiguous()).T,
    )
    assert run_layer(copied_layer) is copied_layer.out
    assert_rows_match(copied_layer.out, compute_expected(copied_layer))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_fused_moe_can_overwrite_x(device, tokens):
    layer = make_layer(device, tokens, top_k=3)
    expected = run_layer(layer)
    assert torch.equal(run_layer(layer._replace(out=layer.x)), expected)


def test_fused_moe_confines_nan_to_its_token_and_keeps_zeros(device):
    layer = make_layer(device)
    expected = run_layer(layer)
    layer.x[1, 3], layer.x[2] = torch.nan, 0
    result = run_layer(layer)
    assert result[1].isnan().all()
    assert not result[2].any()
    assert torch.equal(result[[0, 3, 4]], expected[[0, 3, 4]])


def test_fused_moe_result_does_not_depend_on_token_order(kernel_device):
    layer = make_layer(kernel_device, tokens=40, top_k=3)
    reversed_inputs = {name: getattr(layer, name).flip(0) for name in ("x", "topk_weights", "topk_ids")}
    assert torch.equal(run_layer(layer._replace(**reversed_inputs)).flip(0), run_layer(layer))


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}, {"experts": 0, "routing": "empty"}])
def test_fused_moe_returns_zeros_for_empty_layer_without_kernels(device, sizes):
    layer = make_layer(device, **sizes)
    load_count = jitgemm.stats().loads
    assert torch.equal(run_layer(layer), torch.zeros_like(layer.x))
    assert jitgemm.stats().loads == load_count


def test_fused_moe_sums_down_biases_when_inner_size_is_zero(device):
    layer = make_layer(device, scales="tensor", has_biases=True)
    layer = layer._replace(w_gate_up=layer.w_gate_up[:, :0], w_down=layer.w_down[..., :0], gate_up_bias=None)
    expected = (layer.down_bias[layer.topk_ids].double() * layer.topk_weights[..., None]).sum(1)
    check_layer(layer, expected=expected.cpu())


def test_fused_moe_matches_float64_for_random_sizes(device):
    @settings(max_examples=6 if device.type == "cpu" else 60)
    @given(
        tokens=st.integers(1, 20 if device.type == "cpu" else 700),
        experts=st.integers(3, 9),
        top_k=st.integers(1, 3),
        hidden=st.integers(2, 24 if device.type == "cpu" else 100).map(lambda count: 16 * count),
        inner=st.integers(2, 24 if device.type == "cpu" else 100).map(lambda count: 16 * count),
        scales=st.sampled_from(["tensor", "row", "block"]),
        has_biases=st.booleans(),
    )
    def check_sizes(**options):
        # With one slot and a small inner size, one activation can dominate a row, and one FP8 ulp is 6 to 12% of it.
        check_layer(make_layer(device, **options), max_median_error=0.025, max_error=0.08)

    check_sizes()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda layer: {"x": layer.x.float()}, TypeError, "x must be torch.bfloat16 or torch.float16"),
        (lambda layer: {"x": layer.x[None]}, ValueError, r"x must be \[T, H\]"),
        (lambda layer: {"w_down": layer.w_down.mT}, ValueError, r"w_down \[E, H, I\].*\[4, 128, 256\]"),
        (lambda layer: {"w_down": layer.w_down.float()}, TypeError, "w_down must be torch.float8"),
        (lambda layer: {"topk_ids": layer.topk_ids[:, :1]}, ValueError, r"both be \[T, top_k\]"),
        (lambda layer: {"topk_ids": layer.topk_weights}, TypeError, "topk_ids must be torch.int32"),
        (lambda layer: {"down_scale": torch.ones(3)}, ValueError, "down_scale has shape"),
        (lambda layer: {"gate_up_scale": torch.ones(4, 256, 2)}, ValueError, "gate_up_scale is per 1×128 group"),
        (lambda layer: {"down_bias": torch.ones(256)}, ValueError, r"down_bias must be \[4, 256\]"),
        (lambda layer: {"expert_map": torch.ones(2, 2).int()}, ValueError, "one entry per global expert"),
        (lambda layer: {"out": layer.x.half()}, TypeError, "out is torch.float16"),
        (lambda layer: {"out": layer.w_down.view(torch.bfloat16).view(-1, 256)[:5]}, ValueError, "with w_down"),
    ],
)
def test_fused_moe_rejects_invalid_argument(change, error, message):
    layer = make_layer("cpu")
    with pytest.raises(error, match=message):
        run_layer(layer._replace(**change(layer)))


def test_fused_moe_rejects_unknown_activation_and_too_many_experts():
    with pytest.raises(ValueError, match=r"activation must be one of 'silu'.*not 'relu'"):
        run_layer(make_layer("cpu"), activation="relu")
    with pytest.raises(ValueError, match=r"expert count is 1,025.*limit of 1,024"):
        run_layer(make_layer("cpu", experts=1025, hidden=16, inner=16))


def test_fused_moe_compiles_to_one_graph_for_every_token_count(device):
    def run_with_gelu(*values):
        return run_layer(MoeArguments(*values), activation="gelu")

    torch.compiler.reset()
    compiled = torch.compile(run_with_gelu, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in (5, "default"), (9, "fail_on_recompile"):
        layer = make_layer(device, tokens, has_biases=True)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*layer), run_with_gelu(*layer))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 600])
def test_fused_moe_graph_replays_with_new_routing(tokens):
    layer = make_layer("cuda", tokens, experts=16, top_k=4, hidden=1024, inner=384)
    run_layer(layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [run_layer(layer) for _ in range(3)]  # consecutive calls reuse one workspace
    for routing in "skewed", "empty", "random", "repeated":
        layer.topk_ids.copy_(make_routing(routing, tokens, 16, 4))
        graph.replay()
        assert_rows_match(results[0], compute_expected(layer))
        assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 3000])
def test_fused_moe_is_deterministic_in_chained_calls(tokens):
    """Each call reads the previous result, and programmatic dependent launches must not read stale routing."""
    layers = [make_layer("cuda", tokens, 32, 8, hidden=1024, inner=256, seed=seed) for seed in range(3)]
    ids, weights = torch.empty_like(layers[0].topk_ids), torch.empty_like(layers[0].topk_weights)

    def run_chain(synchronize):
        x = layers[0].x
        for layer in layers * 2:
            routing = {"topk_ids": ids.copy_(layer.topk_ids), "topk_weights": weights.copy_(layer.topk_weights / 8)}
            x = run_layer(layer._replace(x=run_layer(layer._replace(x=x, **routing)).sign(), **routing))
            synchronize()
        return x

    expected = run_chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    for _ in range(10):
        assert torch.equal(run_chain(lambda: None), expected)
