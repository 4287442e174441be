# What is public. Each function is also a command, whose options are in the `cli.py` of its folder.
# This is their order within each task in `headwise --help`.
# ruff: noqa: I001
from .analyses.heads.analysis import heads as heads
from .analyses.lens.analysis import lens as lens
from .analyses.patching.analysis import patch as patch
from .analyses.generation.analysis import generate as generate
from .analyses.cooperation.analysis import cooperation as cooperation
from .analyses.redundancy.analysis import redundancy as redundancy
from .analyses.routing.analysis import routing as routing
from .analyses.curvature.analysis import curvature as curvature
from .papers.processing_modes.analysis import compare as compare
from .analyses.surprisal.analysis import surprisal as surprisal
from .analyses.minimal_pairs.analysis import minimal_pairs as minimal_pairs
from .analyses.garden_path.analysis import garden_path as garden_path
from .studies.study import study as study
from .training.command import train as train
from .studies.track.analysis import track as track
from .analyses.kv_profile.analysis import kv_profile as kv_profile
from .analyses.inspection.analysis import inspect_model as inspect_model
from .analyses.conversion.analysis import convert as convert
from .runs.result import Result as Result
