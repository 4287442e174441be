"""Activation patching: a prompt is run with one unit's value from another prompt's run.

`pairs.py` lays the prompts out, `intact.py` runs them as they are, and `tails.py` runs the tokens from their
first difference on, with a patch. `exact.py`, `paths.py` and `estimates.py` are the methods.
"""
