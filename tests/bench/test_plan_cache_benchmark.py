"""`jitgemm bench plan-cache` on the emulator."""

from jitgemm.bench import plan_cache


def test_measure_plan_cache_times_each_operation(jitgemm_emulator, monkeypatch):
    monkeypatch.setattr(plan_cache, "_THREAD_COUNT", 2)
    results = plan_cache.measure_plan_cache(jitgemm_emulator, max_m=16)
    assert {"gemm", "linear", "quantize", "grouped_gemm", "batched_gemm", "scaled_mm"} <= results.keys()
    for times in results.values():
        assert list(times) == ["warm", "new_m", "new_m_mean", "second_call", "new_thread"] and min(times.values()) > 0
    assert "new thread" in str(plan_cache.build_table(results))
