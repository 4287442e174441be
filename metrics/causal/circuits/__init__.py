"""Circuits: the edges, from a part that writes to the residual stream to one that reads it, that do a task.

`graph.py` names the edges, and `wiring.py` runs a layer whose parts each read a stream of their own. On the
intact runs of `job.py`, `scores.py` then scores every edge, and `runs.py` runs a model with some edges cut.
"""
