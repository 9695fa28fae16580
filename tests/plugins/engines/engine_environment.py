"""The engine and backend under test. Engines fix their FP8 format at import, so a process tests one backend."""

import os
from contextlib import contextmanager
from importlib import import_module

import torch

import jitgemm
from jitgemm import settings
from jitgemm.tensors.devices import get_default_device, get_default_target

ENGINE_NAME = os.environ["TEST_ENGINE"]
DEVICE = get_default_device()
TARGET = get_default_target()  # None on the plain CPU path
USES_FNUZ = jitgemm.fp8_dtype() == torch.float8_e4m3fnuz
# An MLP's reference does not quantize the input of down_proj, which causes a relative error of about 0.027.
MLP_TOLERANCE = 0.05


def import_harness():
    os.environ.update(JITGEMM_ENGINE_PLUGIN="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    return import_module(f"{ENGINE_NAME}_harness")


@contextmanager
def assert_runs_on_jitgemm(call_count):
    """Assert that the block makes `call_count` distinct jitgemm calls, and neither compiles nor loads a kernel."""
    settings.invalidate_caches()  # a call that reuses a plan is not counted
    with jitgemm.configure(on_miss="error"):
        before = jitgemm.stats()
        yield
        after = jitgemm.stats()
    kernel_calls, cpu_calls = after.plans - before.plans, after.cpu_calls - before.cpu_calls
    assert (kernel_calls if TARGET else cpu_calls) >= call_count
    assert (cpu_calls if TARGET else kernel_calls) == 0
    assert after.loads == before.loads
