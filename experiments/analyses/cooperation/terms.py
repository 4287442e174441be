"""The plain words for verdicts, units and replacements, which a report's text and figures share."""

KEYS = ["replace", "site", "layer"]  # the columns that say what was removed
# Each follows "the heads".
PHRASES = {
    "independent": "work alone",
    "interdependent": "need each other",
    "compensating": "stand in for each other",
    "mixed": "interact, without clearly needing or standing in for each other",
    "no effect": "have no effect",
    "undecided": "cannot be judged from these texts",
}
GLOSSES = {
    "work alone": ", so that their effects simply add up",
    "need each other": ", so that losing one does much of the damage of losing all",
    "stand in for each other": ", so that the rest make up for a lost one",
}
NAMES = PHRASES | {"mixed": "mixed", "no effect": "no effect", "undecided": "undecided"}
MEANINGS = {
    "independent": "Their effects add.",
    "interdependent": "Losing one already does much of the damage of losing all.",
    "compensating": "The rest make up for a lost one.",
    "mixed": "Their effects do not add, but they neither clearly need nor stand in for each other.",
    "no effect": "Removing them changes nothing.",
    "undecided": "More texts are needed.",
}
REPLACEMENTS = {"mean": "their mean", "zero": "zero", "resample": "another text's"}
UNITS = {
    "head": "attention head",
    "kv-group": "KV group",
    "channels": "channel block",
    "ffn": "neuron block",
    "expert": "expert",
}
REPLACED = {
    "mean": "replacing their outputs with averages",
    "zero": "setting their outputs to zero",
    "resample": "swapping their outputs between texts",
}
