"""The `jitgemm` command. Subcommands import torch lazily, and only if they need it."""

import sys
from typing import Annotated

import typer

from jitgemm import __version__
from jitgemm.cli import bench, cache, doctor, explain, fetch_ck, tune, warm
from jitgemm.errors import JitGemmError


def main(arguments: list[str] | None = None) -> None:
    """Run one command and exit. Input and environment errors print one message and no traceback."""
    try:
        _build_app()(arguments, prog_name="jitgemm")
    except (JitGemmError, ValueError, OSError) as error:
        print(f"jitgemm: {error}", file=sys.stderr)
        sys.exit(1)


def _build_app() -> typer.Typer:
    # Without Rich markup, a path like `[old]/shapes.csv` is printed verbatim.
    app = typer.Typer(
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("doctor")(doctor.print_diagnostics)
    app.command("explain")(explain.print_plan)
    app.command("warm")(warm.warm_cache)
    app.command("fetch-ck")(fetch_ck.fetch_ck_headers)
    app.command("tune")(tune.tune_shapes)
    app.command("ban")(tune.add_ban)
    app.command("unban")(tune.remove_ban)
    app.add_typer(cache.app, name="cache")
    app.add_typer(bench.app, name="bench")
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"jitgemm {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """FP8 matrix multiply for PyTorch, compiled at first call."""
