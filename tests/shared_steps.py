"""Runs a study as an accelerator would, with several runs in each compiled step."""

from unittest import mock

import own_ideas
from fake_trainer import no_report

from headwise.experiments import study
from headwise.experiments.training import loop
from headwise.experiments.training.step import language_step
from headwise.models.devices.backend import compiling_for


def study_as_on_an_accelerator(config, out):
    """Returns, for each group of runs that trained, how many it had and how many devices held them."""
    groups = []

    def watched_step(*arguments, **options):
        step, place = language_step(*arguments, **options), len(groups)

        def watched(states, *inputs):
            tokens = states.values["embedding.tokens"]
            groups[place:] = [(len(tokens), len(tokens.sharding.device_set))]
            return step(states, *inputs)

        return watched

    with compiling_for("gpu"), no_report(), mock.patch.object(loop, "language_step", watched_step):
        study(config=config, code=own_ideas, out=out)
    return groups
