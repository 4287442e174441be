"""Training one model, or many runs of one architecture at once.

Three files tell the story: `recipe.py` checks a config, `loop.py` trains from it, and `step.py` is the
compiled step. `settings.py` and `architecture.py` declare a config's keys.
"""
