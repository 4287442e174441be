# What is public. Each function is also a command, which is made from its signature and its docstring.
# This is their order within each task in `headwise --help`.
# ruff: noqa: I001
from .analyses.heads.command import heads as heads
from .analyses.retrieval.command import retrieval as retrieval
from .analyses.lens.command import lens as lens
from .analyses.patching.command import patch as patch
from .analyses.circuit.command import circuit as circuit
from .analyses.generation.command import generate as generate
from .analyses.collection.command import collect as collect
from .analyses.cooperation.command import cooperation as cooperation
from .analyses.redundancy.command import redundancy as redundancy
from .analyses.routing.command import routing as routing
from .analyses.curvature.command import curvature as curvature
from .papers.processing_modes.command import compare as compare
from .analyses.surprisal.command import surprisal as surprisal
from .analyses.minimal_pairs.command import minimal_pairs as minimal_pairs
from .analyses.garden_path.command import garden_path as garden_path
from .papers.command import study as study
from .training.command import train as train
from .studies.track.command import track as track
from .analyses.kv_profile.command import kv_profile as kv_profile
from .analyses.inspection.command import inspect_model as inspect_model
from .analyses.conversion.command import convert as convert
from .runs.result import Result as Result
