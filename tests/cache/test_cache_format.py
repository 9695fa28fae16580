"""Format 1, encoded independently from docs/cache.md. A failure means that stored caches and bundles are unreadable."""

import hashlib
import io
import json
import zipfile

import pytest
from cache_harness import make_kernel

import jitgemm
from jitgemm.backends.amd import toolchain
from jitgemm.cache import bundles, listing
from jitgemm.compiler import source
from jitgemm.jit import binaries
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import PlannerOverrides

SOURCE, BINARY = b"the source", b"the binary"
ENTRY_PATH = "kernels/gfx942/tiny_1/f986e48d75d51b6b90495582cb0419f5-d52d2883c4eb78ee5c1f2133a4c14c96"


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def encode_record(record):
    checksum = compute_sha256(json.dumps(record, sort_keys=True, separators=(",", ":")).encode())[:32]
    return json.dumps({**record, "checksum": checksum}).encode()


def make_entry_files():
    files = {"kernel.bin": BINARY, "source.txt": SOURCE, "command.txt": b"hipcc", "log.txt": b""}
    manifest = {
        "target": "gfx942",
        "kernel": "tiny_1",
        "template": "tiny.h",
        "constants": {"VALUE": 1},
        "flags": ["-O3"],
        "toolchain": {"hipcc": "HIP 6.0"},
        "sha256": {name: compute_sha256(content) for name, content in files.items()},
        "created": 1700000000.5,
        "compile_seconds": 20.0,
    }
    return {
        f"{ENTRY_PATH}/{name}": content for name, content in {**files, "entry.json": encode_record(manifest)}.items()
    }


TUNING_RECORDS = encode_record(
    {"tuned": {"a key": [1, "a winner"]}, "banned": {"bad": [1, True], "unbanned": [2, False]}}
)


def encode_bundle(members, version=1):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, content in members.items():
            writer.writestr(name, content)
    return f"jitgemm-bundle {version} {compute_sha256(archive.getvalue())}\n".encode() + archive.getvalue()


def assert_cache_is_readable(monkeypatch):
    monkeypatch.setattr(source, "render_source", lambda kernel: SOURCE.decode())
    monkeypatch.setattr(toolchain, "get_compiler_flags", lambda kernel: ("-O3",))
    with jitgemm.configure(on_miss="error"):
        assert binaries.get_or_compile_binary(make_kernel()) == BINARY
    assert load_planner_overrides() == PlannerOverrides(frozenset({"bad"}), {"a key": "a winner"})
    assert listing.verify_cache() == listing.VerificationResult(1, [])


def test_get_or_compile_binary_reads_format_1_directory(harness, monkeypatch):
    for name, content in {**make_entry_files(), f"preferences/{'0' * 32}.json": TUNING_RECORDS}.items():
        (harness.cache / "v1" / name).parent.mkdir(parents=True, exist_ok=True)
        (harness.cache / "v1" / name).write_bytes(content)
    assert_cache_is_readable(monkeypatch)


def test_import_bundle_reads_format_1_bundle(harness, monkeypatch):
    (harness.root / "bundle").write_bytes(encode_bundle({**make_entry_files(), "preferences.json": TUNING_RECORDS}))
    bundles.import_bundle(harness.root / "bundle")
    assert_cache_is_readable(monkeypatch)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"../escaped": b""}, "not a valid cache path"),
        ({"{root}/escaped": b""}, "not a valid cache path"),
        ({f"{ENTRY_PATH}/../../../../../../escaped": b""}, "not a valid cache path"),
        ({f"{ENTRY_PATH}/extra.txt": b""}, "not a valid cache path"),
        ({f"{ENTRY_PATH}/kernel.bin": b"another binary"}, "kernel.bin is missing or corrupt"),
        ({f"{ENTRY_PATH.replace('tiny_1', 'tiny_2')}/kernel.bin": BINARY}, "entry.json is missing or corrupt"),
        ({f"{ENTRY_PATH}/entry.json": encode_record({"target": 1})}, "entry.json is missing or corrupt"),
        (
            {"preferences.json": encode_record({"tuned": {"a key": "no time"}, "banned": {}})},
            "preferences.json is corrupt",
        ),
        ({f"{ENTRY_PATH}/log.txt": bytes(5000)}, "uncompressed size exceeds"),
    ],
)
def test_import_bundle_rejects_invalid_contents_with_valid_checksum(harness, run_cli, monkeypatch, members, cause):
    monkeypatch.setattr(bundles, "MAX_FILE_BYTES", 4096)
    members = {name.format(root=harness.root): content for name, content in members.items()}
    (harness.root / "bundle").write_bytes(
        encode_bundle({**make_entry_files(), "preferences.json": TUNING_RECORDS, **members})
    )
    status, output = run_cli("cache", "import", harness.root / "bundle")
    assert status == 1 and cause in output
    assert not harness.cache.exists() and not (harness.root / "escaped").exists()


def test_import_bundle_names_unsupported_format(harness, run_cli):
    (harness.root / "bundle").write_bytes(encode_bundle(make_entry_files(), version=2))
    assert "format 2" in run_cli("cache", "import", harness.root / "bundle")[1]
    assert not harness.cache.exists()
