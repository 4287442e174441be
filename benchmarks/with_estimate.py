"""Runs a headwise command, and prints last the bytes that it estimated for itself and for its libraries."""

import atexit

from headwise.experiments.cli import main
from headwise.experiments.runs import memory

if __name__ == "__main__":
    check, estimates = memory.require_host_memory, []

    def noting(parts: dict[str, memory.Need]) -> None:
        estimates.append(sum(each.size for each in parts.values()))
        check(parts)

    memory.require_host_memory = noting
    atexit.register(lambda: print(max(estimates) + memory.RUNTIME_BYTES))
    main()
