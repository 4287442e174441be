"""Every compiled job, at the sizes of published models, on one 16 GB chip and on a slice of four.

`make test` lowers them for a TPU and compiles them for virtual CPU devices; `make test-tpu-compile` compiles
them for a v5e. Nothing is executed or allocated.
"""

import json
import os

import pytest
from command_line import on_devices

pytestmark = pytest.mark.slow

CASES = [
    ("GPT-2", "data=1"),
    ("Llama-3.2-1B", "data=2,model=2"),
    ("OLMoE", "data=1,model=4"),
    ("newer blocks", "data=2,model=2"),
]
if os.environ.get("HEADWISE_COMPILER") == "tpu":
    CASES += [("GPT-2", "data=2,model=2"), ("Llama-3.2-1B", "data=1"), ("OLMoE's first layers", "data=1")]


@pytest.mark.parametrize(("model", "mesh"), CASES)
def test_every_job_compiles_and_a_sweep_fits_the_prediction_and_moves_no_weights(model, mesh):
    figures = json.loads(
        on_devices(4, "import sys; from compiler import jobs; jobs.main(*sys.argv[1:])", model, mesh)
    )
    jobs = figures["jobs"]
    assert all(job["calls"] for job in jobs.values())
    for name in ("sweep", "resampling", "cooperation"):
        assert 0.3 * figures["predicted"] < jobs[name]["peak"] <= figures["predicted"], name
    # An activation has a row for each slot of a pack, and no size of these weights is a multiple of that.
    exchanged = jobs["sweep"]["exchanged"] + jobs["resampling"]["exchanged"]
    assert [shape for shape in exchanged if all(size % figures["slots"] for size in shape)] == []
    assert bool(exchanged) == (mesh != "data=1")
