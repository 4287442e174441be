"""The terms that reports use, and their definitions. A report gives each one where the term first appears."""

import re
from typing import NamedTuple


class Term(NamedTuple):
    name: str
    pattern: str  # how it appears in a report
    meaning: str


TERMS = (
    Term("[a, b]", r"\[-?\d[^\]]*, -?\d", "the 95% interval of the number before it"),
    Term("token", r"[Tt]okens?", "a word, or a piece of one, as the model reads it"),
    Term("BOS", "BOS", "the special token that is put at the beginning of a text"),
    Term("bit", "bits?", "the unit of surprise; a probability of 1/2 is 1 bit, and each halving adds one"),
    Term(
        "surprisal",
        "[Ss]urprisal|surprising",
        "how unexpected the model finds something: −log₂ of its probability",
    ),
    Term("loss", "[Ll]oss", "the mean surprisal of a token; lower is better"),
    Term("perplexity", "[Pp]erplexity", "2 to the power of the loss; lower is better"),
    Term("held out", "[Hh]eld.out", "kept out of training, to test on"),
    Term("logit", "logits?", "the model's score for a token; adding 1 multiplies that token's odds by 2.7"),
    Term(
        "KL",
        "KL",
        "the Kullback-Leibler divergence: how far one prediction is from another, in bits; 0 is no change",
    ),
    Term("entropy", "[Ee]ntropy", "how evenly something is spread, in bits; 0 is all in one place"),
    Term(
        "head",
        "(?<!KV )[Hh]eads?",
        "one of a layer's parallel attention units; head 5.1 is head 1 of layer 5, both counted from 0",
    ),
    Term(
        "KV head",
        "KV (heads?|groups?|ratio|sharing)",
        "one set of keys and values, which a group of heads may share",
    ),
    Term(
        "KV cache",
        "KV cache",
        "the keys and values that a model stores for each token while it generates text",
    ),
    Term(
        "recurrent layer",
        "recurrent",
        "a layer that sums up the earlier tokens in a state of a fixed size, in place of a KV cache",
    ),
    Term("MHA", "MHA", "multi-head attention, in which each head has its own keys and values"),
    Term("GQA", "GQA", "grouped-query attention, in which heads share keys and values"),
    Term("FFN", "FFNs?", "a layer's feed-forward network, whose hidden units are its neurons"),
    Term(
        "expert",
        "[Ee]xperts?|MoE",
        "one of the networks among which a mixture of experts (MoE) chooses for each token; the choosing is "
        "called routing",
    ),
    Term(
        "residual stream",
        "[Rr]esidual streams?",
        "the vector that each token carries through the layers, which add to it",
    ),
    Term("channel", "channels?", "one coordinate of a vector"),
    Term("output projection", "output projection", "the matrix that joins the outputs of a layer's heads"),
    Term("unembedding", "unembedding", "the matrix that turns the last residual stream into logits"),
    Term(
        "ablate",
        "[Aa]blat(e|ed|ing|ion)",
        "to remove a part, by setting its output to zero or to a neutral value",
    ),
    Term(
        "redundancy R",
        "R(?!['’])|[Rr]edundancy",
        "the effect of removing all of a layer's heads, or other units, divided by the mean effect of "
        "removing one",
    ),
    Term(
        "induction head",
        "[Ii]nduction",
        "a head that finds an earlier copy of the present token, and attends to what followed it",
    ),
    Term(
        "duplicate-token head",
        "duplicate.token",
        "a head that attends to an earlier copy of the present token",
    ),
    Term("previous-token head", "previous.token", "a head that attends to the token just before"),
    Term(
        "sink",
        "sinks?",
        "a head that puts far more than an equal share of its attention on the first token, whatever that is",
    ),
    Term(
        "clean and corrupted",
        "corrupted|clean (prompt|run)",
        "two prompts that differ a little; the clean one calls for the answer, and the corrupted one does "
        "not",
    ),
    Term(
        "patch",
        "[Pp]atch(ed|es|ing)?",
        "to copy a part's value from the run of one prompt into that of another",
    ),
    Term(
        "gap", "gap", "how differently the model scores the answer after the clean and the corrupted prompt"
    ),
    Term(
        "circuit",
        "[Cc]ircuits?",
        "some of a model's edges, each of which takes one node's output to a later node; a node is a head, "
        "an FFN, an expert or the input",
    ),
    Term(
        "faithfulness",
        "[Ff]aithfulness",
        "the share of the gap that a circuit keeps when all other edges carry their corrupted values",
    ),
    Term("grammar task", "grammar task", "predicting the sentences of a small made-up language"),
    Term("foil", "foil", "the wrong answer with which the right one is compared"),
    Term(
        "garden path",
        "[Gg]arden.paths?",
        "a sentence that invites a wrong reading at first, such as “The horse raced past the barn fell”; its "
        "control says the same without the ambiguity",
    ),
    Term(
        "critical region",
        "critical (region|word)",
        "the word or words at which the two sentences are compared",
    ),
    Term("spill-over", "spill-over", "the words just after the critical region"),
    Term(
        "reanalysis cost",
        "[Rr]eanalysis",
        "the surprisal of the critical region in a garden path, minus that in its control",
    ),
    Term(
        "persistence",
        "[Pp]ersistence",
        "how many tokens in a row go to the same first-choice expert, on average",
    ),
    Term(
        "word boundary correction",
        "corrected for word boundaries",
        "counts the probability of the space after a word with that word, and not with the next",
    ),
    Term(
        "curvature",
        "[Cc]urvature",
        "how a representation bends as the input moves in a plane: 0 is flat, above 0 is like a sphere, and "
        "below 0 like a saddle. The scale-free form does not change when the representation is enlarged",
    ),
    Term(
        "processing modes",
        "processing modes?",
        "whether a layer's heads work alone or together, which is claimed to change with the input's length",
    ),
    Term(
        "protocol", "protocols?", "one way to measure a claim: what is removed, and how the effect is scored"
    ),
    Term("arm", "[Aa]rms?", "one of the variants that a study compares; the first is the baseline"),
    Term(
        "seed",
        "seeds?",
        "one repetition of the training, with other random initial weights and another order of data",
    ),
    Term("checkpoint", "checkpoints?", "a model as it was saved at one step of training"),
    Term("FLOPs", "G?FLOP(s|/s)", "floating-point operations"),
    Term("effect size d", r"d =|effect size d", "the mean difference over its standard deviation"),
    Term("p", r"p(?= [=<]|,| value|$)", "the chance of so large an effect if there is really none"),
    Term("Holm's correction", "Holm", "raises each p to allow for the number of tests that were made"),
)
_PATTERNS = {term: re.compile(rf"(?<![\w/-])(?:{term.pattern})(?![a-z])", re.MULTILINE) for term in TERMS}


class Glossary:
    """Remembers which terms a page has defined."""

    def __init__(self) -> None:
        self._defined: set[Term] = set()

    def new_in(self, text: str) -> list[Term]:
        """Returns the terms that `text` is the first to use, and then any that their definitions bring in."""
        places = {
            term: pattern.search(text) for term, pattern in _PATTERNS.items() if term not in self._defined
        }
        new = [term for _, term in sorted((match.start(), term) for term, match in places.items() if match)]
        self._defined.update(new)
        return new + self.new_in("\n".join(term.meaning for term in new)) if new else []
