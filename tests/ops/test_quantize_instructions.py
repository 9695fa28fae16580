"""The instructions that the quantizers and the copy kernel execute on the emulated AMD targets."""

import pytest
import torch

import jitgemm
from jitgemm import emulator
from jitgemm.emulator.waves import LANES
from jitgemm.targets import AMD_TARGETS
from jitgemm.tensors.formats import FN, FNUZ

MAX_VECTOR_INSTRUCTIONS_PER_ELEMENT = 14  # an MI355X executes 14.7 in the time that its memory takes
pytestmark = [pytest.mark.parametrize("target", AMD_TARGETS), pytest.mark.usefixtures("jitgemm_shared_cache")]


def trace_quantize(target, shape, per, dtype=torch.bfloat16):
    """Return the executed instructions of each wave."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    with jitgemm.configure(emulate=target), emulator.record_traces() as traces:
        jitgemm.quantize(x, per)
    return [list(trace.iterate_instructions(wave)) for trace in traces for wave in range(trace.wave_count)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("per", "shape"),
    [*(("row", (2, k)) for k in (4096, 5120, 7168, 18432)), ("group", (2, 4096)), ("block", (128, 128))],
    ids=str,
)
def test_quantize_stays_within_vector_instruction_budget(target, per, shape, dtype):
    texts = [line.text for wave in trace_quantize(target, shape, per, dtype) for line, _ in wave]
    vector_instruction_count = sum(not text.startswith("s_") for text in texts)
    assert vector_instruction_count * LANES / (shape[0] * shape[1]) <= MAX_VECTOR_INSTRUCTIONS_PER_ELEMENT


@pytest.mark.parametrize("operation", ["transposed_quantize", "dequantize", "convert_fp8"])
def test_conversion_kernels_issue_vector_loads_before_waiting(target, operation):
    x = torch.ones(128, 128, dtype=torch.bfloat16)
    calls = {
        "transposed_quantize": lambda: jitgemm.quantize(x.T, "block"),
        "dequantize": lambda: jitgemm.dequantize(x.to(FN), 0.5, torch.bfloat16),
        "convert_fp8": lambda: jitgemm.convert_fp8(x.to(FN), 0.5, FNUZ),
    }
    with jitgemm.configure(emulate=target), emulator.record_traces() as traces:
        calls[operation]()
    texts = [line.text for line, _ in traces[0].iterate_instructions(0)]
    positions = [position for position, text in enumerate(texts) if text.startswith("global_load")]
    assert len(positions) >= 4 and not any("vmcnt" in text for text in texts[positions[0] : positions[-1]])


def test_quantize_waits_once_per_four_loads_in_long_rows(target):
    wave = trace_quantize(target, (1, 3 * 16384), "row")[0]
    load_counts = [
        sum(wave[position].line.text.startswith("global_load") for position in completed) for _, completed in wave
    ]
    assert [count for count in load_counts if count] == [4] * 5  # the second pass reuses one cached iteration
