"""Installs conda-forge's Python in the given folder. setup.sh runs this where no Python suits torch_xla.

It needs py-rattler, and must keep running on Python 3.10.
"""

import asyncio
import os
import sys

import rattler


async def install(folder: str) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["python 3.11.*", "pip"], virtual_packages=machine)
    await rattler.install(packages, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
    os._exit(0)  # rattler's threads must not outlive the interpreter's clean-up, which can crash them.
