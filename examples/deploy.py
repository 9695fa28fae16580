"""Build a kernel cache on a machine with no GPU, and serve from it on one with no compiler.

    python examples/deploy.py build kernels.bundle --target gfx942    # in the image build
    python examples/deploy.py serve kernels.bundle                    # on the server

To serve with no GPU, set JITGEMM_EMULATE=gfx942.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import jitgemm

# A small MLP for batches of up to 8 rows. For a real model, `warm --model DIRECTORY --tp 8` covers every M.
MAX_BATCH_SIZE, HIDDEN_SIZE, INTERMEDIATE_SIZE = 8, 128, 256
SHAPE_OPTIONS = [
    f"--shape={MAX_BATCH_SIZE},{INTERMEDIATE_SIZE},{HIDDEN_SIZE}",
    f"--shape={MAX_BATCH_SIZE},{HIDDEN_SIZE},{INTERMEDIATE_SIZE}",
]


def run_jitgemm(*arguments):
    subprocess.run([sys.executable, "-m", "jitgemm", *map(str, arguments)], check=True)


def build_bundle(bundle, target):
    run_jitgemm("warm", "--target", target, *SHAPE_OPTIONS)
    run_jitgemm("warm", "--target", target, *SHAPE_OPTIONS, "--check")
    run_jitgemm("cache", "export", bundle, "--target", target)


def serve_from_bundle(bundle):
    import torch

    from jitgemm.cache.bundles import import_bundle

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # With on_miss="error", a cache miss raises immediately instead of blocking a request on a compile.
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        jitgemm.configure(cache_dir=cache_directory, on_miss="error"),
    ):
        import_bundle(bundle)
        torch.manual_seed(0)
        up_weight, down_weight = (
            torch.randn(shape, device=device).bfloat16()
            for shape in [(INTERMEDIATE_SIZE, HIDDEN_SIZE), (HIDDEN_SIZE, INTERMEDIATE_SIZE)]
        )
        fp8_up, fp8_down = jitgemm.quantize(up_weight), jitgemm.quantize(down_weight)
        for row_count in (1, MAX_BATCH_SIZE):
            x = torch.randn(row_count, HIDDEN_SIZE, device=device).bfloat16()
            y = jitgemm.linear(jitgemm.linear(x, *fp8_up).relu(), *fp8_down)
            expected = (x @ up_weight.T).relu() @ down_weight.T
            print(f"{row_count} rows: {(y - expected).norm() / expected.norm():.1%} from bf16")
    print(f"{jitgemm.stats().disk_hits} kernels from the bundle, {jitgemm.stats().compiles} compiled")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["build", "serve"])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--target", default="gfx942")
    options = parser.parse_args()
    if options.step == "build":
        build_bundle(options.bundle, options.target)
    else:
        serve_from_bundle(options.bundle)
