"""How the whole `redundancy` command grows with the number of texts and with their length."""

import tempfile
from importlib.resources import files
from pathlib import Path

from .measure import GPT2, HEADWISE, Process, describe_machine, run, target


def main(scratch: Path) -> None:
    print(describe_machine("jax"))
    packaged = (files("headwise.experiments") / "data" / "texts.txt").read_text("utf-8").splitlines()

    def measure(name: str, texts: list[str], *options: str) -> Process:
        file = scratch / f"{name}.txt"
        file.write_text("\n".join(texts), "utf-8")
        process = run([HEADWISE, "redundancy", GPT2, "--texts", file, "--out", scratch / name, *options])
        print(f"{name:<28}{process.seconds:>7.1f} s{process.gigabytes:>7.2f} GB")
        return process

    texts = packaged + [text.split(maxsplit=5)[-1] for text in packaged]
    workload = ("--layers", "all", "--lengths", "1-16", "--site", "head")
    few, many = (measure(f"{count} texts", texts[:count], *workload) for count in (8, 80))
    target("Time for ten times the texts", many.seconds / few.seconds, 11, at_most=True)
    target("Memory for ten times the texts", many.gigabytes / few.gigabytes, 1.3, at_most=True)
    measure("one text of 1,000 tokens", [" ".join(packaged)], "--lengths", "1-1000", "--site", "head")
    measure("the default run", packaged)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
