"""The private torch names exist, behave as the package assumes, and are used in one module only."""

import ast
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import jitgemm
from jitgemm.tensors import torch_internals

PACKAGE_DIRECTORY = Path(jitgemm.__file__).parent
NAMED_TUPLE_ATTRIBUTES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# Underscored names that are not torch internals, by package.
ALLOWED_NAMES = {
    # The attributes and hooks that subclasses of `nn.Module` use, then those of Transformers and Accelerate.
    "nn": {"_modules", "_parameters", "_apply", "_save_to_state_dict", "_load_from_state_dict"}
    | {"_apply_gate", "_hf_hook", "_keys_to_ignore_on_load_unexpected"},
    "plugins": {"_derived_weight_cache_error", "_enum", "_POSSIBLE_FP8_KERNELS", "_POSSIBLE_FP8_BLOCK_KERNELS"}
    | {"_batch_invariant_fp8_kernel", "_get_linear_backend"},
    "bench": {"_C", "_scaled_mm", "_scaled_grouped_mm"},  # DeepGEMM's extension module, and the torch baselines
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_ATTRIBUTES


def find_private_torch_names(source):
    """Return private names imported from torch and, in a module that imports torch, private non-self attributes."""
    nodes, import_paths = list(ast.walk(ast.parse(source))), []
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            import_paths += [(prefix + alias.name).split(".") for alias in node.names]
    names = {name for path in import_paths if path[0] == "torch" for name in path}
    if names:
        names |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"}
    return set(filter(is_private, names))


@pytest.mark.parametrize(
    "source", ["import torch._C", "from torch import _C", "import torch; torch._C.f()", "import torch; tensor._C"]
)
def test_find_private_torch_names_detects_each_form(source):
    assert find_private_torch_names(source) == {"_C"}


def test_package_uses_private_torch_names_only_in_torch_internals():
    private_names_by_path = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        relative_path = path.relative_to(PACKAGE_DIRECTORY)
        allowed_names = ALLOWED_NAMES.get(relative_path.parts[0], set())
        if names := find_private_torch_names(path.read_text(encoding="utf-8")) - allowed_names:
            private_names_by_path[str(relative_path)] = names
    assert list(private_names_by_path) == ["tensors/torch_internals.py"], private_names_by_path


def test_has_alias_detects_each_kind_of_alias():
    tensor = torch.zeros(4)
    for make_alias in (torch.Tensor.detach, torch.Tensor.numpy, lambda tensor: tensor.data[1:]):
        assert not torch_internals.has_alias(tensor)
        alias = make_alias(tensor)
        assert torch_internals.has_alias(tensor)
        del alias


def test_list_written_arguments_finds_positional_keyword_and_listed_tensors():
    aten = torch.ops.aten
    assert torch_internals.list_written_arguments(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert torch_internals.list_written_arguments(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert torch_internals.list_written_arguments(aten._foreach_add_.List, (["a", "b"], ["c"]), {}) == ["a", "b"]


def test_get_dispatch_mode_count_counts_active_modes():
    with FlopCounterMode(display=False):
        assert torch_internals.get_dispatch_mode_count() == 1
    assert torch_internals.get_dispatch_mode_count() == 0


def test_is_pre_dispatch_active_detects_pre_dispatch_tracing():
    states = []
    for pre_dispatch in (False, True):
        make_fx(lambda: states.append(torch_internals.is_pre_dispatch_active()), pre_dispatch=pre_dispatch)()
    assert states == [False, True]


def test_has_storage_and_is_functorch_transform_active_detect_vmap():
    states = []

    def record_state(x):
        states.append((torch_internals.has_storage(x), torch_internals.is_functorch_transform_active()))
        return x

    record_state(torch.ones(2))
    torch.vmap(record_state)(torch.ones(2))
    assert states == [(True, False), (False, True)]


def test_increment_versions_invalidates_saved_tensor():
    saved = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * saved).sum()
    torch_internals.increment_versions((saved,))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_is_instrumentation_active_detects_forward_ad():
    with forward_ad.dual_level():
        assert torch_internals.is_forward_ad_active() and torch_internals.is_instrumentation_active()
    assert not torch_internals.is_forward_ad_active() and not torch_internals.is_instrumentation_active()


def test_record_profiler_range_emits_event():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch_internals.is_instrumentation_active()
        with torch_internals.record_profiler_range("test_range"):
            pass
    assert "test_range" in [event.name for event in profile.events()]


def test_is_zero_tensor_is_false_for_allocated_zeros():
    assert torch_internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not torch_internals.is_zero_tensor(torch.zeros(2))


def test_replace_op_call_redirects_python_calls():
    op = torch.library.custom_op("jitgemm_test::negate", torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor")
    overload = torch.ops.jitgemm_test.negate.default
    dispatch = torch_internals.replace_op_call(overload, lambda x: "replaced")
    assert op and overload(torch.ones(1)) == "replaced"
    assert dispatch(torch.ones(1)).item() == -1


def test_mark_constant_result_matches_assume_constant_result():
    actual, expected = (lambda: None), (lambda: None)
    torch_internals.mark_constant_result(actual)
    torch.compiler.assume_constant_result(expected)
    assert vars(actual) and vars(actual).items() <= vars(expected).items()


def test_make_tensor_guard_compares_metadata_and_rejects_duplicates():
    tensor = torch.ones(2, 2)
    check_tensors = torch_internals.make_tensor_guard([tensor, tensor.clone()])
    assert check_tensors(tensor, torch.zeros(2, 2))
    parameter = torch.nn.Parameter(torch.ones(2, 2), requires_grad=False)
    mismatches = [tensor, tensor.t(), tensor[:1], tensor.half(), tensor.to("meta"), tensor.clone().requires_grad_()]
    for mismatch in (*mismatches, parameter, 1.0, None):
        assert not check_tensors(tensor, mismatch)


def test_make_dynamic_tensor_guard_ignores_only_dynamic_sizes_and_strides():
    tensor, fixed = torch.ones(2, 2), torch.ones(2, 2)
    check_tensors = torch_internals.make_dynamic_tensor_guard([tensor, fixed], [True, False])
    assert check_tensors(torch.ones(7, 5).t(), fixed)
    assert not check_tensors(tensor, fixed.t()) and not check_tensors(tensor, torch.ones(3, 2))
    for mismatch in (tensor[0], tensor.half(), tensor.to("meta"), tensor.clone().requires_grad_(), tensor.to_sparse()):
        assert not check_tensors(mismatch, fixed)


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_get_strided_allocator_returns_distinct_tensors(device_type):
    allocate = torch_internals.get_strided_allocator(device_type)
    first, second = (allocate((2, 3), (3, 1), torch.float16) for _ in range(2))
    assert (first.device.type, first.shape, first.stride(), first.dtype) == (device_type, (2, 3), (3, 1), torch.float16)
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.gpu
def test_make_stream_getter_follows_current_stream_and_device():
    device_index = torch.cuda.current_device()
    assert torch_internals.make_device_index_getter()() == device_index
    get_stream = torch_internals.make_stream_getter(device_index)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert get_stream() == stream.cuda_stream
    assert get_stream() == torch.cuda.current_stream().cuda_stream
