"""`jitgemm doctor`."""

import json
from dataclasses import asdict

import typer

from jitgemm.cli.options import JsonOption


def print_diagnostics(as_json: JsonOption = False) -> None:
    """Check the GPU, compilers, runtime and cache, print a fix for each problem, and verify one GEMM."""
    from jitgemm.deploy.diagnostics import run_diagnostics  # imports torch

    results = []
    for result in run_diagnostics():
        results.append(result)
        if not as_json:  # print incrementally, since the GEMM may have to compile
            print(f"{result.status:8}{result.part:13}{result.detail}".replace("\n", "\n" + " " * 21), flush=True)
    passed = all(result.status != "problem" for result in results)
    if as_json:
        print(json.dumps({"ok": passed, "findings": list(map(asdict, results))}, indent=2))
    raise typer.Exit(0 if passed else 1)
