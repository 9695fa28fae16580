"""Executed traces."""

from probe_kernels import run_probe

from jitgemm import emulator
from jitgemm.emulator import scheduler


def test_record_traces_follows_each_wave_across_batches(monkeypatch):
    monkeypatch.setattr(scheduler, "BATCH_WAVES", 4)
    body = """_Pragma("nounroll") for (int i = 0; i < block * 2 + thread / 64; ++i) asm volatile("s_sleep 1");
      sync_block();"""
    with emulator.record_traces() as traces:
        run_probe(body, blocks=5, threads=128)
    run_probe(body)
    [trace] = traces
    assert (trace.kernel_name, trace.wave_count) == ("probe", 10)
    for wave in range(trace.wave_count):
        texts = [instruction.line.text for instruction in trace.iterate_instructions(wave)]
        assert (texts.count("s_sleep 1"), texts.count("s_barrier"), texts[-1]) == (wave, 1, "s_endpgm")


def test_iterate_instructions_links_each_wait_to_its_accesses():
    loads = "".join(rf"global_load_dword v{register}, %1, %0\n" for register in (10, 11, 12))
    body = f"""asm volatile("{loads}s_waitcnt vmcnt(2)\\ns_waitcnt vmcnt(2)\\ns_waitcnt vmcnt(0)"
                            :: "s"(in), "v"(0) : "v10", "v11", "v12");"""
    with emulator.record_traces() as traces:
        run_probe(body)
    executed = list(traces[0].iterate_instructions(0))
    first_load_index = next(
        position for position, (line, _) in enumerate(executed) if line.text.startswith("global_load")
    )
    waits = executed[first_load_index + 3 : first_load_index + 6]
    assert [wait.completed_accesses for wait in waits] == [
        (first_load_index,),
        (),
        (first_load_index + 1, first_load_index + 2),
    ]
