"""Counts the mainloop instructions and the store width in an AMD binary's disassembly."""

from dataclasses import dataclass

from jitgemm.emulator.disassembly import disassemble

_STORE_BYTES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


@dataclass(frozen=True, order=True)
class Loop:
    """Instruction counts for one iteration: one K tile, or two with a preshuffled weight."""

    mfmas: int
    loads: int
    shared_reads: int
    shared_writes: int
    spills: int  # to memory, to lanes or to accumulator registers

    def __str__(self) -> str:
        return f"{self.mfmas}/{self.loads}/{self.shared_reads}/{self.shared_writes}"


@dataclass(frozen=True)
class Listing:
    loops: tuple[Loop, ...]  # the distinct mainloops, shortest first
    store_bytes: int  # of the widest store


def read_listing(binary: bytes, target: str) -> Listing:
    """A mainloop is a branch-free instruction sequence that contains an MFMA and branches back to its start."""
    lines = disassemble(binary, target)
    opcodes = {line.address: line.text.split()[0] for line in lines}
    loops = set()
    for line in lines:
        if line.text.startswith("s_cbranch") and line.branch_target <= line.address:
            addresses = range(line.branch_target, line.address)
            body = [opcodes[address] for address in addresses if address in opcodes]
            if _count_opcodes(body, "v_mfma") and not _count_opcodes(body, "s_cbranch", "s_branch"):
                loops.add(_summarize_loop(body))
    stores = (opcode for opcode in opcodes.values() if opcode.startswith(("global_store", "buffer_store")))
    return Listing(tuple(sorted(loops)), max(_STORE_BYTES[opcode.split("_")[2]] for opcode in stores))


def _summarize_loop(body: list[str]) -> Loop:
    return Loop(
        mfmas=_count_opcodes(body, "v_mfma"),
        loads=_count_opcodes(body, "buffer_load", "global_load", "flat_load", "s_load"),
        shared_reads=_count_opcodes(body, "ds_read"),
        shared_writes=_count_opcodes(body, "ds_write"),
        spills=_count_opcodes(body, "scratch_", "v_readlane", "v_writelane", "v_accvgpr"),
    )


def _count_opcodes(opcodes: list[str], *prefixes: str) -> int:
    return sum(opcode.startswith(prefixes) for opcode in opcodes)
