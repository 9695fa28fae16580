"""Compiler discovery, CK download, and compilation with the real hipcc and NVRTC."""

import hashlib
import re
import shutil
import sys
import threading
import zipfile
from dataclasses import replace

import pytest
from cache_harness import TEMPLATE, make_kernel

import jitgemm
from jitgemm import backends
from jitgemm.backends.amd import discovery, fetch_ck, toolchain
from jitgemm.backends.amd.flags import COERCION_OPTION, render_ck_config
from jitgemm.backends.hopper import toolchain as hopper_toolchain
from jitgemm.cache import listing
from jitgemm.compiler.files import COMMAND
from jitgemm.emulator.disassembly import disassemble
from jitgemm.errors import CompileError, DeviceError, ToolchainError
from jitgemm.jit import binaries

ELF_MACHINES = {"gfx942": 224, "gfx950": 224, "sm90": 190}  # ELF's EM_AMDGPU and EM_CUDA


@pytest.fixture
def real_harness(harness, real_hipcc, monkeypatch):
    monkeypatch.setenv("JITGEMM_HIPCC", str(real_hipcc))
    return harness


@pytest.fixture
def nvrtc():
    try:
        hopper_toolchain.find_compiler(make_kernel(target="sm90")).get_identity()
    except ToolchainError as error:
        pytest.skip(str(error))


@pytest.fixture
def isolated_harness(harness, monkeypatch):
    """Redirects every search path to a directory under the harness that contains neither hipcc nor CK."""
    for name in ("JITGEMM_HIPCC", "JITGEMM_CK_DIR"):
        monkeypatch.delenv(name)
    for name, directory in {"PATH": "path", "ROCM_PATH": "rocm", "XDG_DATA_HOME": "data"}.items():
        monkeypatch.setenv(name, str(harness.root / directory))
    (harness.root / "site/_rocm_sdk_devel").mkdir(parents=True)
    (harness.root / "site/_rocm_sdk_devel/__init__.py").touch()
    (harness.root / "venv").mkdir()
    monkeypatch.syspath_prepend(harness.root / "site")
    monkeypatch.setattr(discovery, "OPT_ROCM", harness.root / "opt")
    monkeypatch.setattr(sys, "prefix", str(harness.root / "venv"))
    monkeypatch.setattr(sys, "executable", str(harness.root / "venv/bin/python"))
    return harness


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_hipcc_compiles_header_free_kernel_without_ck(real_harness, target):
    with jitgemm.configure(ck_dir="/absent"):
        binary = binaries.get_or_compile_binary(make_kernel(target=target))
    assert binary[18] == ELF_MACHINES[target] and target.encode() in binary and b"tiny_1" in binary
    assert "/" not in "".join(listing.listing()[0].toolchain.values()).partition("(")[0]


def test_hipcc_compiles_with_shell_characters_in_paths(real_harness, monkeypatch):
    special_directory = real_harness.root / "a b$HOME'\"`x`;é"
    shutil.copytree(real_harness.ck, special_directory / "ck")
    monkeypatch.setenv("TMPDIR", str(special_directory))
    monkeypatch.setattr("tempfile.tempdir", str(special_directory))
    with jitgemm.configure(cache_dir=special_directory / "cache", ck_dir=special_directory / "ck"):
        assert b"ck_tiny_1" in binaries.get_or_compile_binary(make_kernel(ck=True))
    assert sorted(path.name for path in special_directory.iterdir()) == ["cache", "ck"]


def test_hipcc_ignores_environment_variables_that_add_options(real_harness, monkeypatch):
    expected = binaries.get_or_compile_binary(make_kernel())
    monkeypatch.setenv("HIPCC_COMPILE_FLAGS_APPEND", "-O0")
    monkeypatch.setenv("CCC_OVERRIDE_OPTIONS", "+-O0")
    with jitgemm.configure(cache_dir=real_harness.root / "other"):
        assert binaries.get_or_compile_binary(make_kernel()) == expected


def test_hipcc_prefers_existing_ck_config_to_generated_config(real_harness):
    (real_harness.ck / "include/ck/config.h").write_text('#error "jitgemm: this CK has no gfx950 support"\n')
    (real_harness.ck / "include/ck/version.h").write_text("#define CK_VERSION 1.1.0\n")
    versions = r"HIP \d.*clang version.*\(1\.1\.0, headers \w+\) cannot build it: this CK has no gfx950 support\. "
    with pytest.raises(ToolchainError, match=versions + ".*jitgemm fetch-ck"):
        binaries.get_or_compile_binary(make_kernel(ck=True))


def test_render_ck_config_selects_fp8_format_and_rejects_unknown_target():
    assert "CK_USE_OCP_FP8" in render_ck_config("gfx950")
    assert "CK_USE_OCP_FP8" not in render_ck_config("gfx942")
    with pytest.raises(ValueError, match="unknown target 'gfx90a'"):
        render_ck_config("gfx90a")


def test_hipcc_reports_unsupported_target_as_too_old(real_harness, monkeypatch):
    flags = toolchain.get_compiler_flags
    monkeypatch.setattr(toolchain, "get_compiler_flags", lambda kernel: (*flags(kernel), "--offload-arch=gfx999"))
    with pytest.raises(ToolchainError, match=r"too old to support gfx942\. Upgrade ROCm"):
        binaries.get_or_compile_binary(make_kernel())


def test_hipcc_compile_error_includes_diagnostics(real_harness):
    (real_harness.templates / "tiny.h").write_text(TEMPLATE.replace("VALUE", "nonsense"))
    with pytest.raises(CompileError, match="undeclared identifier 'nonsense'"):
        binaries.get_or_compile_binary(make_kernel())


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("HIP version: 5.7.31921", r"too old: it is HIP 5\.7\.31921.*ROCm 6"),
        ("no libLLVM", "(?s)is unusable.*no libLLVM"),
    ],
)
def test_query_version_rejects_old_or_failing_hipcc(harness, version, message):
    (harness.tools / "version").write_text(version)
    with pytest.raises(ToolchainError, match=message):
        binaries.get_or_compile_binary(make_kernel())


def test_query_version_reports_spaces_in_hipcc_path(harness):
    tools = harness.tools.rename(harness.root / "my tools")
    (tools / "version").write_text("sh: 1: my: not found")
    with jitgemm.configure(hipcc=tools / "hipcc"), pytest.raises(ToolchainError, match="path with no spaces"):
        binaries.get_or_compile_binary(make_kernel())


def test_find_compiler_does_not_search_if_setting_is_invalid(harness):
    with (
        jitgemm.configure(hipcc=harness.tools),
        pytest.raises(ToolchainError, match=r"JITGEMM_HIPCC is .*not an executable file"),
    ):
        binaries.get_or_compile_binary(make_kernel())
    with jitgemm.configure(ck_dir=harness.tools), pytest.raises(ToolchainError, match=r"JITGEMM_CK_DIR is .*has no"):
        binaries.get_or_compile_binary(make_kernel(ck=True))


def test_find_hipcc_searches_and_reports_each_directory(isolated_harness):
    directories = [isolated_harness.root / name for name in ("venv/bin", "path", "rocm/bin", "opt/bin")]
    directories.append(isolated_harness.root / "site/_rocm_sdk_devel/bin")
    with pytest.raises(ToolchainError, match=r"hipcc was not found.*" + re.escape(", ".join(map(str, directories)))):
        binaries.get_or_compile_binary(make_kernel())
    for directory in reversed(directories):
        shutil.copytree(isolated_harness.tools, directory)
        assert toolchain.find_compiler(make_kernel()).get_locations() == {"hipcc": str(directory / "hipcc")}


def test_find_hipcc_falls_back_to_amdclang(isolated_harness):
    for name in ("rocm/lib/llvm/bin/amdclang++", "path/amdclang++", "opt/bin/hipcc"):  # in increasing priority
        program = isolated_harness.root / name
        program.parent.mkdir(parents=True)
        shutil.copy(isolated_harness.hipcc, program)
        assert discovery.find_hipcc(None) == program


@pytest.mark.parametrize("uses_ck", [False, True])
def test_compile_with_amdclang_matches_hipcc(real_harness, real_hipcc, uses_ck):
    amdclang = real_hipcc.resolve().with_name("amdclang++")
    if not amdclang.exists():
        pytest.skip(f"there is no {amdclang}")
    expected = binaries.get_or_compile_binary(make_kernel(ck=uses_ck))
    expected_identity = toolchain.find_compiler(make_kernel()).get_identity()
    with jitgemm.configure(hipcc=amdclang, cache_dir=real_harness.root / "other"):
        actual = binaries.get_or_compile_binary(make_kernel(ck=uses_ck))
        identity = toolchain.find_compiler(make_kernel()).get_identity()
    assert disassemble(actual, "gfx942") == disassemble(expected, "gfx942")
    assert identity["hipcc"].partition(", ")[2] == expected_identity["hipcc"].partition(", ")[2]


@pytest.mark.parametrize("is_accepted", [True, False])
def test_compile_passes_coercion_option_only_where_accepted(harness, is_accepted):
    message = f"clang (LLVM option parsing): Unknown command line argument '{COERCION_OPTION}'."
    if not is_accepted:
        harness.set_hook(f'case "$*" in *{COERCION_OPTION}*) echo "{message}"; exit 1;; esac')
    expected = binaries.get_or_compile_binary(make_kernel(ck=True))
    [entry] = harness.list_entries()
    assert (COERCION_OPTION in (entry / COMMAND).read_text()) == is_accepted
    with jitgemm.configure(hipcc=harness.root / "absent", on_miss="error"):
        assert binaries.get_or_compile_binary(make_kernel(ck=True)) == expected


def test_find_ck_searches_and_reports_each_directory(isolated_harness, monkeypatch):
    shutil.copytree(isolated_harness.tools, isolated_harness.root / "tree/bin")
    monkeypatch.setenv("JITGEMM_HIPCC", str(isolated_harness.root / "tree/bin/hipcc"))
    download_directories = [f"{parent}/jitgemm/ck-{discovery.PINNED_CK}" for parent in ("venv/share", "data")]
    roots = [
        isolated_harness.root / name for name in (*download_directories, "tree", "rocm", "opt", "site/_rocm_sdk_devel")
    ]
    with pytest.raises(ToolchainError, match=r"jitgemm fetch-ck.*" + re.escape(", ".join(map(str, roots)))):
        binaries.get_or_compile_binary(make_kernel(ck=True))
    for root in reversed(roots):
        shutil.copytree(isolated_harness.ck, root, dirs_exist_ok=True)
        assert toolchain.find_compiler(make_kernel(ck=True)).get_locations()["ck"] == str(root)


@pytest.fixture
def wheel(harness, monkeypatch):
    """A small wheel that replaces the pinned one. pip is restricted to its directory."""
    path = harness.root / "wheels/mock_ck-1.0-py3-none-any.whl"
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mock_ck/__init__.py", "")
        archive.writestr("mock_ck/ck/include/ck/ck.hpp", "// CK")
        archive.writestr("mock_ck/ck/include/ck_tile/core.hpp", "")
        archive.writestr("mock_ck-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: mock_ck\nVersion: 1.0\n")
        archive.writestr("mock_ck-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    release = replace(fetch_ck.PINNED, requirement="mock_ck==1.0", sha256=sha256, root="mock_ck/ck/")
    monkeypatch.setattr(fetch_ck, "PINNED", release)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(path.parent))
    return path


@pytest.mark.parametrize("has_pip", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_fetch_ck_downloads_wheel_and_unpacks_only_ck_headers(harness, wheel, run_cli, monkeypatch, has_pip):
    if not has_pip:
        monkeypatch.setattr(fetch_ck, "distributions", lambda name: [])
    status, output = run_cli("fetch-ck", "--to", harness.root / "fetched")
    assert status == 0, output
    unpacked_names = [path.name for path in sorted((harness.root / "fetched").rglob("*"))]
    assert unpacked_names == ["include", "ck", "ck.hpp"]


def test_fetch_ck_installs_in_search_path_and_is_idempotent(isolated_harness, wheel, run_cli):
    assert run_cli("fetch-ck", "--wheel", wheel)[0] == 0
    assert (discovery.find_ck(None, None) / "include/ck/ck.hpp").read_text() == "// CK"
    wheel.unlink()
    assert run_cli("fetch-ck")[0] == 0


def test_fetch_ck_rejects_checksum_mismatch(harness, wheel, run_cli):
    wheel.write_bytes(wheel.read_bytes() + b"\0")
    status, output = run_cli("fetch-ck", "--wheel", wheel, "--to", harness.root / "fetched")
    assert status == 1 and "sha256" in output
    assert not (harness.root / "fetched").exists()


def test_nvrtc_compiles_cubin_without_gpu(harness, nvrtc):
    binary = binaries.get_or_compile_binary(make_kernel(target="sm90"))
    assert binary[18] == ELF_MACHINES["sm90"] and b"tiny_1" in binary
    version = listing.listing()[0].toolchain["nvrtc"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", version)
    if version.startswith("12."):  # NVRTC 12 records the architecture only in the ELF flags: 90, and a bit for the "a"
        assert binary[48] == 90 and binary[49] & 8
    else:
        assert b"sm_90a" in binary


def test_nvrtc_compile_error_includes_diagnostics(harness, nvrtc):
    (harness.templates / "tiny.h").write_text(TEMPLATE.replace("VALUE", "nonsense"))
    with pytest.raises(CompileError, match='"nonsense" is undefined'):
        binaries.get_or_compile_binary(make_kernel(target="sm90"))


def test_nvrtc_compiles_concurrently(harness, nvrtc, monkeypatch):
    barrier, run_nvrtc = threading.Barrier(2, timeout=60), hopper_toolchain._run_nvrtc

    def run_nvrtc_after_barrier(*arguments):
        if arguments[-1] == "CUBIN":
            barrier.wait()
        return run_nvrtc(*arguments)

    monkeypatch.setattr(hopper_toolchain, "_run_nvrtc", run_nvrtc_after_barrier)
    monkeypatch.setattr("jitgemm.jit.limits.get_job_limit", lambda high_memory: 2)
    monkeypatch.setattr("jitgemm.jit.limits._semaphores", {})
    compiled_binaries = binaries.compile_kernels([make_kernel(1, "sm90"), make_kernel(2, "sm90")])
    assert all(kernel.name.encode() in binary for kernel, binary in compiled_binaries.items())


def test_get_or_compile_binary_requires_nvrtc_only_on_cache_miss(harness, nvrtc):
    binaries.get_or_compile_binary(make_kernel(target="sm90"))
    script = """
        sys.modules["cuda.bindings"] = None
        binaries.get_or_compile_binary(make_kernel(1, "sm90"))
        try:
            binaries.get_or_compile_binary(make_kernel(2, "sm90"))
        except jitgemm.JitGemmError as error:
            print(error)
    """
    assert re.search("NVRTC was not found.*pip install", harness.run_script(script).stdout)


def test_get_driver_names_cuda_bindings_version_matching_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delitem(sys.modules, "jitgemm.backends.hopper.driver", raising=False)
    monkeypatch.setattr("torch.version.cuda", "12.8")
    with pytest.raises(DeviceError, match=re.escape("pip install 'cuda-bindings==12.*'")):
        backends.get_driver("sm90")
