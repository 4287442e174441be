"""Controlled studies: arms that are trained over seeds, and a verdict on each difference between them.

Start at `study.py`. `runner.py` says which runs there are, `work.py` stores them, and `trainer.py` trains.
"""
