"""Runs the manual's commands and Python examples as a new user would: installed, and outside the checkout.

A `sh` block runs as written, after the page's blocks with titles are saved as files. A `console`
block needs hardware, data or models that not everyone has, and is not run.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, kinds):
    return re.findall(rf"^```(?:{kinds})\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(page, kinds="sh"):
    lines = [line for block in blocks(page, kinds) for line in block.replace("\\\n", "").splitlines()]
    return [line for line in lines if "headwise " in line]


def install(source, scratch):
    subprocess.run([sys.executable, "-m", "venv", scratch / "venv"], check=True)
    pip = [scratch / "venv/bin/pip", "--quiet"]
    if source == "git":
        subprocess.run([*pip, "install", f"git+{ROOT.as_uri()}"], check=True)
    else:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scratch, ROOT], check=True)
        subprocess.run([*pip, "install", *scratch.glob("headwise-*.whl")], check=True)


def run_page(page, scratch):
    path = f"{scratch / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"
    options = {"check": True, "cwd": scratch, "env": os.environ | {"PATH": path}}
    for name, content in re.findall(
        r'^```(?:toml|py|text) title="(.+?)"\n(.*?)^```', page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    ):
        (scratch / name).write_text(content)
    for command in commands(page):
        print(f"$ {command}", flush=True)
        subprocess.run(command, shell=True, **options)
    if code := "\n".join(blocks(page, "python")):
        print(f"$ the Python of {page.name}", flush=True)
        (scratch / "example.py").write_text(code, "utf-8")
        subprocess.run(["python", "example.py"], **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES, help="by default, all")
    parser.add_argument(
        "--source", choices=["wheel", "git"], default="wheel", help="git takes the last commit"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder in which to leave the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        install(arguments.source, folder)
        for each in arguments.pages:
            run_page(each, folder)
