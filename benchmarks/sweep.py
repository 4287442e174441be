"""The ablation sweep against TransformerLens, nnsight and the machine's matmul ceiling."""

import json
import tempfile
from pathlib import Path

import numpy as np

from .measure import GPT2, HEADWISE, describe_machine, matmul_ceiling, run, run_module, target
from .sweep_workers import TEXTS, WORKERS

WORKLOAD_GFLOP = 3500


def main(scratch: Path) -> None:
    print(describe_machine("jax", "torch", "transformer-lens", "nnsight"))
    run([HEADWISE, "redundancy", GPT2, "--lengths", "1", "--out", scratch / "download"])
    ceilings = [matmul_ceiling()]
    whole, warm = {}, {}
    for library in WORKERS:
        answer = scratch / f"{library}.npy"
        output = run_module("sweep_workers", library, 3, answer).output
        warm[library] = min(json.loads(output.splitlines()[-1])[1:])
        whole[library] = run_module("sweep_workers", library, 1, answer)
        ours, theirs = np.load(scratch / "headwise.npy"), np.load(answer)
        np.testing.assert_allclose(theirs[0], ours[0], atol=1e-4, rtol=1e-3, err_msg=f"{library}: kl")
        np.testing.assert_allclose(theirs[1], ours[1], atol=1e-3, rtol=1e-3, err_msg=f"{library}: loss")
    options = ["--texts", TEXTS, "--layers", "all", "--lengths", "1-16", "--site", "head"]
    command = run([HEADWISE, "redundancy", GPT2, *options, "--out", scratch / "run"])
    ceilings.append(matmul_ceiling())
    ceiling = {name: max(each[name] for each in ceilings) for name in ceilings[0]}

    print(
        "The answers agree. Matmul GFLOP/s: "
        + ", ".join(f"{name} {rate:.0f}" for name, rate in ceiling.items())
    )
    print(f"{'':<36}{'warm s':>8}{'process s':>11}{'peak GB':>9}")
    for library, process in whole.items():
        print(f"{library:<36}{warm[library]:>8.1f}{process.seconds:>11.1f}{process.gigabytes:>9.2f}")
    print(f"{'headwise command, with its report':<44}{command.seconds:>11.1f}{command.gigabytes:>9.2f}")
    peer = "TransformerLens"
    target(f"Times as fast as {peer}, once compiled", warm[peer] / warm["headwise"], 2.4)
    target(f"Times as fast as {peer}, whole process", whole[peer].seconds / whole["headwise"].seconds, 2)
    target("The same for the command, report included", whole[peer].seconds / command.seconds, 2.4)
    print(f"Times as fast as nnsight, once compiled: {warm['nnsight'] / warm['headwise']:.2f}")
    target("Share of the matmul ceiling", WORKLOAD_GFLOP / warm["headwise"] / max(ceiling.values()), 0.7)
    target("Peak GB of the command", command.gigabytes, 2.5, at_most=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
