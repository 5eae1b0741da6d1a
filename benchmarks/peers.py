"""Other libraries, each in an environment of its own."""

import subprocess
import sys
from pathlib import Path

TORCH = "torch==2.13.0"


def run_peer(package: str, script: str, *arguments: object) -> list[tuple[float, ...]]:
    """Each line that the script prints, as numbers."""
    home = Path(".venv/peers", package)
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in ([TORCH], [TORCH, package]):
            subprocess.run([home / "bin/pip", "install", "--quiet", *packages], check=True)
        (home / "installed").touch()
    command = [home / "bin/python", Path(__file__).with_name(script), *map(str, arguments)]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [tuple(map(float, line.split())) for line in lines]
