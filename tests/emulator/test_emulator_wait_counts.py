"""The wait-count check: each counter's ordering rules, and off-by-one errors injected into a GEMM binary."""

import re
import struct
from functools import partial

import pytest
import torch
from gemm_helpers import Operand
from probe_kernels import TARGETS, run_probe

import jitgemm
from jitgemm import emulator
from jitgemm.backends.amd.instance import Instance
from jitgemm.backends.amd.tiles import ROW_TILES
from jitgemm.emulator import EmulatorError, host
from jitgemm.emulator.code_object import CodeObject
from jitgemm.emulator.program import Program
from jitgemm.jit import binaries
from jitgemm.ops.gemm import run_with_instance

# %0 and %1 are `out` in scalar and vector registers, and %2 is zero.
GLOBAL_10, GLOBAL_11 = (f"global_load_dword v{register}, %2, %0" for register in (10, 11))
LDS_10, LDS_11 = (f"ds_read_b32 v{register}, %2" for register in (10, 11))
SCALAR_20, SCALAR_21 = (f"s_load_dword s{register}, %0, 0" for register in (20, 21))
FLAT_10, FLAT_11 = (f"flat_load_dword v{register}, %1" for register in (10, 11))
GLOBAL_STORE, READ_10, READ_20 = "global_store_dword %2, %2, %0", "v_mov_b32 v12, v10", "s_mov_b32 s22, s20"


def format_waitcnt(counts):
    return f"s_waitcnt {counts}"


# By name: the instructions, and the register and wait that the error names, or None if they are valid.
SEQUENCES = {
    "vmcnt is in order": ([GLOBAL_10, GLOBAL_11, format_waitcnt("vmcnt(1)"), READ_10], None),
    "vmcnt too high": ([GLOBAL_10, GLOBAL_11, format_waitcnt("vmcnt(2)"), READ_10], ("v10", "vmcnt(1)")),
    "store counts in vmcnt": ([GLOBAL_10, GLOBAL_STORE, format_waitcnt("vmcnt(1)"), READ_10], None),
    "vmcnt high bits": ([GLOBAL_10, *[GLOBAL_11] * 40, format_waitcnt("vmcnt(40)"), READ_10], None),
    "vmcnt high bits too high": (
        [GLOBAL_10, *[GLOBAL_11] * 40, format_waitcnt("vmcnt(41)"), READ_10],
        ("v10", "vmcnt(40)"),
    ),
    "maximum count does not wait": (
        [LDS_10, *[LDS_11] * 20, format_waitcnt("vmcnt(0)"), READ_10],
        ("v10", "lgkmcnt(14)"),
    ),
    "wrong counter": ([GLOBAL_10, format_waitcnt("lgkmcnt(0)"), READ_10], ("v10", "vmcnt(0)")),
    "barrier does not wait": ([GLOBAL_10, "s_barrier", READ_10], ("v10", "vmcnt(0)")),
    "overwrite by ALU": ([GLOBAL_10, "v_mov_b32 v10, 0"], ("v10", "vmcnt(0)")),
    "overwrite in order": ([GLOBAL_10, GLOBAL_10, LDS_11, LDS_11], None),
    "overwrite by another type": ([GLOBAL_10, LDS_10], ("v10", "vmcnt(0)")),
    "address operand": ([GLOBAL_10, "global_load_dword v10, v10, %0"], ("v10", "vmcnt(0)")),
    "store data": ([GLOBAL_10, "global_store_dword %2, v10, %0"], ("v10", "vmcnt(0)")),
    "register range": (["global_load_dwordx2 v[10:11], %2, %0", "v_mov_b32 v12, v11"], ("v11", "vmcnt(0)")),
    "accumulator": (["ds_read_b32 a10, %2", READ_10, "v_accvgpr_read_b32 v12, a10"], ("a10", "lgkmcnt(0)")),
    "LDS is in order": ([LDS_10, "ds_write_b32 %2, %2", format_waitcnt("lgkmcnt(1)"), READ_10], None),
    "LDS permute": (["ds_bpermute_b32 v10, %2, %2", READ_10], ("v10", "lgkmcnt(0)")),
    "scalar load may complete before LDS": (
        [LDS_10, SCALAR_20, format_waitcnt("lgkmcnt(1)"), READ_10],
        ("v10", "lgkmcnt(0)"),
    ),
    "scalar loads are unordered": (
        [SCALAR_20, SCALAR_21, format_waitcnt("lgkmcnt(1)"), READ_20],
        ("s20", "lgkmcnt(0)"),
    ),
    "scalar overwrite": ([SCALAR_20, SCALAR_20], ("s20", "lgkmcnt(0)")),
    "implicit vcc": (["s_load_dwordx2 vcc, %0, 0", "s_cbranch_vccz 0"], ("vcc_lo", "lgkmcnt(0)")),
    "FLAT with both waits": ([FLAT_10, format_waitcnt("vmcnt(0)"), format_waitcnt("lgkmcnt(0)"), READ_10], None),
    "FLAT counts in lgkmcnt": ([FLAT_10, format_waitcnt("vmcnt(0)"), READ_10], ("v10", "lgkmcnt(0)")),
    "FLAT is unordered": ([FLAT_10, FLAT_11, format_waitcnt("vmcnt(1) lgkmcnt(0)"), READ_10], ("v10", "vmcnt(0)")),
    "FLAT may complete before global": ([GLOBAL_10, FLAT_11, format_waitcnt("vmcnt(1)"), READ_10], ("v10", "vmcnt(0)")),
}


def format_assembly(instructions):
    text = r"\n".join([*instructions, format_waitcnt("vmcnt(0) lgkmcnt(0)")])
    clobbers = '"v10", "v11", "v12", "a10", "s20", "s21", "s22", "vcc", "memory"'
    return f'asm volatile("{text}" :: "s"(out), "v"(out), "v"(0) : {clobbers});'


@pytest.mark.parametrize("name", SEQUENCES)
def test_wait_count_check_follows_isa_ordering_rules(name):
    body = "".join(
        f"if (n == {index}) {format_assembly(instructions)}"
        for index, (instructions, _) in enumerate(SEQUENCES.values())
    )
    options, expected = {"n": list(SEQUENCES).index(name), "threads": 1, "shared_bytes": 16}, SEQUENCES[name][1]
    if expected is None:
        assert not run_probe(body, **options).any()
    else:
        register, wait = expected
        with pytest.raises(EmulatorError, match=f"uses {register} while .* `s_waitcnt {re.escape(wait)}` is missing"):
            run_probe(body, **options)


def test_wait_count_check_tracks_divergent_waves_separately():
    """Every wave loads, only wave `n` skips the wait, and all reconverge before the read."""
    instructions = r"\n".join(
        [GLOBAL_10, "s_cmp_eq_u32 %1, %3", "s_cbranch_scc1 1", format_waitcnt("vmcnt(0)"), "s_nop 0", READ_10]
    )
    body = f"""const int wave = __builtin_amdgcn_readfirstlane(block * 2 + thread / 64);
      asm volatile("{instructions}" :: "s"(in), "s"(wave), "v"(0), "s"((int)n) : "v10", "v12", "scc");"""
    run_probe(body, blocks=3, threads=128, n=6)
    with pytest.raises(EmulatorError, match=r"in workgroup 1, wave 1: it uses v10"):
        run_probe(body, blocks=3, threads=128, n=3)


def make_lds_exchange(first_access, second_access):
    """Each thread accesses its own slot, then the other wave's. `n` is the number of barriers before the wait."""
    return f"""u32 value = thread;
      asm volatile("{first_access}\\n"
                   "s_cmp_eq_u32 %3, 0\\ns_cbranch_scc1 1\\ns_barrier\\ns_waitcnt lgkmcnt(0)\\n"
                   "s_cmp_eq_u32 %3, 1\\ns_cbranch_scc1 1\\ns_barrier\\n"
                   "{second_access}\\ns_waitcnt lgkmcnt(0)"
                   : "+v"(value) : "v"(4 * thread), "v"(4 * (thread ^ 64)), "s"((int)n) : "scc", "memory");
      out[thread] = value;"""


@pytest.mark.parametrize(
    ("first_access", "second_access"),
    [("ds_write_b32 %1, %0", "ds_read_b32 %0, %2"), ("ds_read_b32 %0, %1", "ds_write_b32 %2, %0")],
    ids=["read after write", "write after read"],
)
def test_race_check_requires_lds_wait_before_barrier(first_access, second_access):
    body, options = make_lds_exchange(first_access, second_access), {"threads": 128, "shared_bytes": 512}
    run_probe(body, out_words=128, n=0, **options)  # wait, barrier
    run_probe(body, out_words=128, n=2, **options)  # barrier, wait, barrier
    with pytest.raises(EmulatorError, match=f"LDS race .* no `s_waitcnt` that covers `{first_access.split()[0]}"):
        run_probe(body, out_words=128, n=1, **options)  # barrier, wait


def increment_wait_count(binary, kernel_name, line, counter):
    """Return `binary` with the count of `counter` in the `s_waitcnt` at `line` increased by one."""
    word = line.first_word
    if counter == "lgkmcnt":
        word += 1 << 8
    else:
        vmcnt = (word & 15 | (word >> 14 & 3) << 4) + 1
        word = word & ~0xC00F | vmcnt & 15 | vmcnt >> 4 << 14
    code = CodeObject(binary, kernel_name)
    offset = binary.index(code.image[code.entry :][:256].tobytes()) + line.address - code.entry
    return binary[:offset] + struct.pack("<I", word) + binary[offset + 4 :]


def list_covering_waits(trace, access_prefix):
    """Return the executed waits whose latest covered access starts with `access_prefix`."""
    executed = list(trace.iterate_instructions(0))
    waits = (
        line for line, covered in executed if covered and executed[max(covered)].line.text.startswith(access_prefix)
    )
    return list(dict.fromkeys(waits))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("counter", "access_prefix", "message"),
    [
        ("vmcnt", "buffer_load", r"uses v\d+ while `buffer_load.* `s_waitcnt vmcnt\(\d+\)` is missing"),
        ("lgkmcnt", "ds_read", r"uses [va]\d+ while `ds_read.* `s_waitcnt lgkmcnt\(\d+\)` is missing"),
        ("lgkmcnt", "s_load", r"uses s\d+ while `s_load.* `s_waitcnt lgkmcnt\(0\)` is missing"),
        ("lgkmcnt", "ds_write", r"LDS race .* no `s_waitcnt` that covers `ds_write"),
    ],
    ids=["global load", "LDS read", "scalar load", "LDS write"],
)
def test_wait_count_check_detects_off_by_one_in_gemm_binary(
    jitgemm_shared_cache, monkeypatch, target, counter, access_prefix, message
):
    tile, execute_dispatch, errors = ROW_TILES[0], host.execute_dispatch, []
    binary = binaries.get_or_compile_binary(tile.get_kernel(target))
    with jitgemm.configure(emulate=target):
        x, w = (Operand((rows, 3 * tile.k), "row", torch.device("cpu"), seed=rows) for rows in (tile.m, tile.n))
        run_gemm = partial(run_with_instance, Instance(target, tile), x.q, w.q, x.scale, w.scale)
        with emulator.record_traces() as traces:
            run_gemm()
        # Some waits are stricter than the executed path requires, so modify one at a time until a launch fails.
        for line in list_covering_waits(traces[-1], access_prefix):
            program = Program(increment_wait_count(binary, tile.name, line, counter), tile.name, target)
            monkeypatch.setattr(
                host, "execute_dispatch", lambda _, *arguments, program=program: execute_dispatch(program, *arguments)
            )
            try:
                run_gemm()
            except EmulatorError as error:
                errors.append(str(error))
                if re.search(message, errors[-1]):
                    return
    pytest.fail(f"no modified wait raised {message!r}; the errors were {errors}")
