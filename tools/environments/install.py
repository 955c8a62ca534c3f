"""Usage: install.py PACKAGES.txt FOLDER DOWNLOADS

Installs conda-forge packages with py-rattler, on a machine that has no conda installer.
"""

import asyncio
import sys
from pathlib import Path

import rattler


async def install(packages: Path, folder: Path, downloads: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        packages.read_text().split(),
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, folder, cache_dir=downloads / "packages", show_progress=sys.stderr.isatty()
    )


if __name__ == "__main__":
    asyncio.run(install(*map(Path, sys.argv[1:])))
