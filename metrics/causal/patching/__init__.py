"""Activation patching: a prompt is run with one unit's value from another prompt's run.

`pairs.py` lays the prompts out, and `intact.py` runs them as they are. The methods, in `exact.py`, `paths.py`
and `estimates.py`, then run the engine's stage on the tokens from the prompts' first difference on.
"""
