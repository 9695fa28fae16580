"""`PreshuffledWeight` under torch's own operations: each gives the plain weight's result or a clear error."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm.tensors.preshuffle import PreshuffledWeight

FP8 = torch.float8_e4m3fn


def make_weights(*shape):
    """Return a plain weight with random bytes other than NaN, and its preshuffled copy."""
    plain = torch.randint(0x7F, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).view(FP8)
    return plain, PreshuffledWeight.from_plain(plain)


def assert_same_values(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.float().tolist() == expected.float().tolist()


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 50), st.integers(1, 70))
def test_from_plain_stores_zero_padded_blocks(group_count, n, k):
    plain, weight = make_weights(group_count, n, k)
    expected = torch.zeros(group_count, -(-n // 16), -(-k // 16), 16, 16, dtype=torch.uint8)
    rows, columns = torch.arange(n)[:, None], torch.arange(k)
    expected[:, rows // 16, columns // 16, rows % 16, columns % 16] = plain.view(torch.uint8)
    assert torch.equal(weight.blocks.view(torch.uint8), expected) and weight.blocks.is_contiguous()
    assert_same_values(weight.unshuffle(), plain)


def test_from_plain_and_unshuffle_copy_a_single_block():
    plain, weight = make_weights(16, 16)  # the two layouts coincide
    expected = plain.clone()
    plain.zero_()
    weight.unshuffle().zero_()
    assert_same_values(weight, expected)


READS = {
    "clone": lambda w: w.clone(),
    "data": lambda w: w.data,
    "cast": lambda w: w.to(torch.bfloat16),
    "copy with to": lambda w: w.to("cpu", copy=True),
    "matrix": lambda w: w[1],
    "every other matrix": lambda w: w[::2],
    "rows": lambda w: w[1, 3:19],
    "columns": lambda w: w[..., 5::3],
    "empty slice": lambda w: w[3:],
    "transpose": lambda w: w.mT,
    "contiguous transpose": lambda w: w.mT.contiguous(),
    "reshape": lambda w: w.reshape(-1, 20),
    "expand": lambda w: w[2].expand(2, -1, -1),
    "bytes": lambda w: w.view(torch.uint8)[1:],
    "split": lambda w: w.split(7, dim=1)[2],
    "index": lambda w: w[torch.tensor([2, 0])],
    "cat": lambda w: torch.cat([w, w[:1]]),
    "copy to plain": lambda w: torch.empty(w.shape, dtype=FP8).copy_(w),
    "deepcopy": lambda w: copy.deepcopy(w[1:]),
    "pickle": lambda w: pickle.loads(pickle.dumps(w.view(torch.uint8)[1])),
    "parameter": lambda w: torch.nn.Parameter(w, requires_grad=False),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_preshuffled_weight_reads_as_plain_weight(read, is_inference):
    plain, weight = make_weights(3, 21, 40)
    with torch.inference_mode(is_inference):
        assert_same_values(read(weight), read(plain))


@pytest.mark.parametrize("name", ["clone", "data", "copy with to", "matrix", "deepcopy", "parameter"])
def test_preshuffled_weight_keeps_layout_of_whole_matrices(name):
    assert READS[name](make_weights(3, 21, 40)[1]).has_whole_matrices()


WRITES = {
    "copy": lambda w, source: w.copy_(source),
    "data": lambda w, source: w.data.copy_(source.float()),
    "broadcast": lambda w, source: w.copy_(source[0, 0]),
    "own matrix": lambda w, source: w[0].copy_(w[2]),
    "matrix": lambda w, source: w.__setitem__(1, source[0]),
    "shard": lambda w, source: w.data[2].narrow(0, 5, 9).copy_(source[0, :9]),
    "transpose": lambda w, source: w.mT[:, :3].copy_(source.mT[:, 3:6]),
    "bytes": lambda w, source: w.view(torch.uint8)[..., 7].fill_(3),
    "out": lambda w, source: torch.cat([source[:1], source[:1]], out=w[1:]),
    "foreach": lambda w, source: torch._foreach_copy_([w[0, :2], w[0, 2:4]], [source[1, :2], source[2, :2]]),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_preshuffled_weight_is_written_in_place(write, is_inference):
    plain, weight = make_weights(3, 21, 40)
    source, address = plain.view(torch.uint8).flip(1, 2).view(FP8), weight.blocks.data_ptr()
    with torch.inference_mode(is_inference):
        write(plain, source), write(weight, source)
    assert weight.blocks.data_ptr() == address
    assert_same_values(weight.blocks, PreshuffledWeight.from_plain(plain).blocks)


@pytest.mark.parametrize("write", [WRITES["copy"], WRITES["matrix"]], ids=["copy", "matrix"])
def test_preshuffled_weight_is_written_in_compiled_function(write):
    plain, weight = make_weights(3, 21, 40)
    source = plain.view(torch.uint8).flip(1, 2).view(FP8)
    write(plain, source), torch.compile(write, backend="aot_eager", fullgraph=True)(weight, source)
    assert_same_values(weight, plain)


def test_share_memory_moves_blocks_to_shared_memory():
    plain, weight = make_weights(21, 40)
    alias = weight.addressable_alias
    assert not weight.is_shared() and weight.share_memory_() is weight and weight.is_shared()
    assert alias.data_ptr() == weight.blocks.data_ptr()
    assert_same_values(weight, plain)


def test_data_setter_replaces_preshuffled_storage():
    (_, weight), (plain, source) = make_weights(21, 40), make_weights(5, 7)
    assert weight.addressable_alias.data_ptr() == weight.blocks.data_ptr()
    weight.data = source
    assert_same_values(weight, plain)
    assert weight.addressable_alias.data_ptr() == source.blocks.data_ptr()


ERRORS = {
    "data_ptr": (lambda plain, w: w.data_ptr(), "unshuffle"),
    "dlpack": (lambda plain, w: torch.from_dlpack(w), "unshuffle"),
    "safetensors": (lambda plain, w: safetensors.torch.save({"w": w}), "unshuffle"),
    "wider view": (lambda plain, w: w.view(torch.int32), "unshuffle"),
    "transpose in place": (lambda plain, w: w.t_(), "shape or storage of a preshuffled weight"),
    "data of plain tensor": (lambda plain, w: setattr(plain, "data", w), "cannot be a preshuffled weight"),
    "plain data": (lambda plain, w: setattr(w, "data", plain), "cannot be a plain tensor"),
}


@pytest.mark.parametrize(("operation", "message"), ERRORS.values(), ids=ERRORS)
def test_preshuffled_weight_rejects_access_to_its_memory(operation, message):
    plain, weight = make_weights(21, 40)
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation(plain, weight)
    assert_same_values(weight, plain)


def test_module_saves_plain_weight_and_loads_into_preshuffled_one():
    plain, weight = make_weights(21, 40)
    module, file = torch.nn.Module(), io.BytesIO()
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    torch.save(module.to("cpu").state_dict(), file)
    state_dict = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(state_dict["weight"]) is torch.Tensor

    module.weight.zero_()
    module.load_state_dict(state_dict)
    assert type(module.weight) is PreshuffledWeight and isinstance(copy.deepcopy(module).weight, torch.nn.Parameter)
    assert_same_values(module.weight, plain)
    assert module.to("meta").weight.blocks.is_meta
