"""Runs the manual's commands as a new user would: from a built wheel, outside the checkout.

A `sh` block runs as written, after the page's blocks with titles are saved as files. A `console`
block needs hardware or models that not everyone has. Arguments name the pages; by default all.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page, kinds="sh"):
    blocks = re.findall(rf"^```(?:{kinds})\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [
        line for block in blocks for line in block.replace("\\\n", "").splitlines() if "headwise " in line
    ]


def main(scratch):
    subprocess.run([sys.executable, "-m", "venv", scratch / "venv"], check=True)
    subprocess.run([scratch / "venv/bin/pip", "install", "--quiet", ROOT], check=True)
    environment = os.environ | {"PATH": f"{scratch / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"}
    for page in map(Path, sys.argv[1:] or PAGES):
        for name, content in re.findall(
            r'^```(?:toml|py|text) title="(.+?)"\n(.*?)^```',
            page.read_text("utf-8"),
            re.MULTILINE | re.DOTALL,
        ):
            (scratch / name).write_text(content)
        for command in commands(page):
            print(f"$ {command}", flush=True)
            subprocess.run(command, shell=True, check=True, cwd=scratch, env=environment)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
