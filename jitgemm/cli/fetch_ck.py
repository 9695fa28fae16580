"""`jitgemm fetch-ck`: download Composable Kernel's headers if the ROCm installation has no compatible ones."""

from pathlib import Path
from typing import Annotated

import typer

from jitgemm import settings


def fetch_ck_headers(
    wheel: Annotated[Path | None, typer.Option(help="Unpack this copy of the wheel instead of downloading.")] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--to", help="Unpack here, for use as JITGEMM_CK_DIR.")
    ] = None,
    older: Annotated[bool, typer.Option("--older", help="Fetch the older version that the tests also use.")] = False,
) -> None:
    """Fetch the pinned copy of Composable Kernel's headers, into a directory that is searched by default."""
    from jitgemm.backends.amd import fetch_ck as ck

    release = ck.OLDER if older else ck.PINNED
    ck_directory = ck.fetch_headers(release, wheel, output_directory).absolute()
    print(f"Composable Kernel of {release.version} is in {ck_directory}")
    configured_directory = settings.get_settings().ck_dir
    if (output_directory or older) and configured_directory != ck_directory:
        print("Set JITGEMM_CK_DIR to that directory to use it.")
    elif configured_directory and configured_directory != ck_directory:
        print(f"JITGEMM_CK_DIR is {configured_directory}; unset it to use this copy.")
