"""A model's senders, receivers and edges (Hanna et al. 2024), and which of them a circuit keeps."""

from bisect import bisect_left
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ....models.config import MIXERS, LayerConfig, ModelConfig
from ....models.errors import HeadwiseError
from ....models.mixers.mixer import Inlet, Mixer, mixer_named, mixer_of, mixer_place
from ....models.own_parts import edits_of, own_parts
from ....models.sites import MODEL_SITES, site_kind

INPUT, LOGITS = "input", "logits"
WHOLE = "in"  # the kind of a receiver that is all of a part's input
Circuit = Bool[np.ndarray, " edge"]
# The sites whose value several nodes share, in every layer and in one with experts.
_SHARED_SITES = (
    *("residual_pre", "residual_mid", "residual_post", "attention_canon", "ffn_canon"),
    *("attention_input", "attention_output", "attention_normed", "ffn_normed"),
)
_SHARED_BY_EXPERTS = ("ffn_input", "ffn_output", "routed_output")


class Sender(NamedTuple):
    name: str
    layer: int  # −1 for the input
    sublayer: int  # as `Block.sublayer` numbers them


class EdgeReceiver(NamedTuple):
    name: str
    kind: str  # q, k, v, kv, gate, router or `WHOLE`
    layer: int  # the number of layers, for the logits
    sublayer: int
    serves: tuple[int, ...]  # the senders whose outputs depend on it directly
    reach: int  # it reads so many of the first senders


def sublayer_inlets(config: ModelConfig, layer: LayerConfig) -> list[list[Inlet]]:
    """For each sublayer, its receivers in groups. A mixer of the user's is one receiver."""
    mixer, whole = mixer_of(config, layer), [Inlet(WHOLE, 1)]
    is_plain = layer.mixer in MIXERS and mixer_place(layer) not in own_parts(config)
    inlets = [(mixer.inlets(config, layer) if is_plain else []) or whole]
    inlets += [whole] * (config.ffn_depth + bool(config.layer_embedding))
    if experts := layer.experts:
        inlets[1] = [Inlet("router", 1), Inlet(WHOLE, experts.count + bool(experts.shared_width))]
    return inlets


def _refuse_what_is_no_sum(config: ModelConfig) -> None:
    for layer, own in enumerate(config.each_layer):
        if own.norm_placement == "post":
            raise HeadwiseError(
                f"a circuit needs a residual stream that is a sum, and layer {layer} norms the stream itself "
                "(post-norm, as in OPT-350m); patch --into follows paths in such a model"
            )
        mixer, code = mixer_of(config, own), own_parts(config).get(mixer_place(own))
        is_no_mixer = own.mixer in MIXERS and mixer is mixer_named(own.mixer)
        if code and (is_no_mixer or mixer.__call__ is not Mixer.__call__):
            raise HeadwiseError(
                f"a circuit needs each head's share of a layer's output, which {code.name} does not give; "
                "make it a Mixer, and override mix_tokens in place of __call__"
            )
        for site, edit in edits_of(config, f"{layer}."):
            refuse_shared_edit(config, layer, site, edit.name)


def refuse_shared_edit(config: ModelConfig, layer: int, site: str, editor: str) -> None:
    by_experts = site not in MODEL_SITES and config.layer(layer).experts
    if site_kind(site) in (*_SHARED_SITES, *(_SHARED_BY_EXPERTS if by_experts else ())):
        raise HeadwiseError(
            f"a circuit needs a residual stream that is a sum, and {editor} edits {layer}.{site}, "
            "which several nodes share; an edit must lie inside one head, FFN or expert"
        )


class Graph:
    """The edges are ordered by receiver, and then by sender. Both are in the order of the computation."""

    def __init__(self, config: ModelConfig) -> None:
        _refuse_what_is_no_sum(config)
        self.config, self.senders = config, [Sender(INPUT, -1, 0)]
        self.receivers: list[EdgeReceiver] = []
        for layer in range(config.layers):
            self.senders += _senders(config, layer)
        for layer, own in enumerate(config.each_layer):
            for sublayer, inlets in enumerate(sublayer_inlets(config, own)):
                for inlet in inlets:
                    self.receivers += self._of_inlet(layer, sublayer, inlet)
        self.receivers.append(EdgeReceiver(LOGITS, WHOLE, config.layers, 0, (), len(self.senders)))
        self._reaches = np.array([each.reach for each in self.receivers])
        self.size = int(self._reaches.sum())  # the number of edges

    def _nodes(self, layer: int, sublayer: int) -> list[int]:
        return [number for number, each in enumerate(self.senders) if each[1:] == (layer, sublayer)]

    def _of_inlet(self, layer: int, sublayer: int, inlet: Inlet) -> list[EdgeReceiver]:
        config, nodes, is_key = self.config, self._nodes(layer, sublayer), inlet.kind in ("k", "v", "kv")
        reach = self._nodes(layer, 0)[0] if config.parallel_residual and sublayer == 1 else nodes[0]
        if inlet.kind == "router":
            nodes = [each for each in nodes if not self.senders[each].name.endswith("shared")]
            return [EdgeReceiver(f"m{layer}.router", inlet.kind, layer, sublayer, tuple(nodes), reach)]
        later = [at for at, source in enumerate(config.kv_from) if is_key and source == layer != at]
        groups = np.hstack(
            [np.reshape(self._nodes(at, sublayer), (inlet.groups, -1)) for at in (layer, *later)]
        )
        receivers = []
        for number, group in enumerate(groups.tolist()):
            name = f"a{layer}.all" if inlet.groups == 1 and not is_key else f"a{layer}.kv{number}"
            name = (name if group[1:] else self.senders[group[0]].name) + f"<{inlet.kind}>" * (sublayer == 0)
            receivers.append(EdgeReceiver(name, inlet.kind, layer, sublayer, tuple(group), reach))
        return receivers

    @cached_property
    def is_edge(self) -> Bool[np.ndarray, "receiver sender"]:
        return np.arange(len(self.senders)) < self._reaches[:, None]

    @cached_property
    def ends(self) -> Int[np.ndarray, "2 edge"]:
        """The numbers of each edge's sender, and of its receiver."""
        return np.array(np.nonzero(self.is_edge)[::-1], np.int32)

    def names(self, edges: Int[np.ndarray, " chosen"] | slice = slice(None)) -> list[str]:
        """Such as `a8.h6->a9.h9<q>`: of all edges, or of some."""
        ends = self.ends[:, edges].T.tolist()
        return [f"{self.senders[first].name}->{self.receivers[second].name}" for first, second in ends]

    def in_layer(self, layer: int) -> tuple[slice, slice]:
        """The numbers of a layer's senders, and of its receivers."""
        senders, receivers = (
            slice(*(bisect_left(parts, at, key=lambda each: each.layer) for at in (layer, layer + 1)))
            for parts in (self.senders, self.receivers)
        )
        return senders, receivers

    @cached_property
    def _services(self) -> Int[np.ndarray, "2 service"]:
        return np.array([(at, node) for at, each in enumerate(self.receivers) for node in each.serves]).T

    def _connected(self, edges: Int[np.ndarray, " chosen"]) -> Int[np.ndarray, " kept"]:
        servers, served = self._services
        while True:
            senders, receivers = self.ends[:, edges]
            is_fed, is_alive = np.zeros(len(self.receivers), bool), np.zeros(len(self.senders), bool)
            is_fed[receivers] = is_alive[0] = True
            is_alive[served[is_fed[servers]]] = True
            is_alive &= np.bincount(senders, minlength=len(is_alive)) > 0
            is_wanted = np.arange(len(is_fed)) == len(is_fed) - 1
            is_wanted[servers[is_alive[served]]] = True
            if (is_kept := is_alive[senders] & is_wanted[receivers]).all():
                return edges
            edges = edges[is_kept]

    def pruned(self, edges: Int[np.ndarray, " chosen"]) -> Circuit:
        """The circuit of these edges, less those of any node that has no edge in or no edge out."""
        circuit = np.zeros(self.size, bool)
        circuit[self._connected(edges)] = True
        return circuit

    def largest(self, scores: Float[np.ndarray, " edge"], size: int) -> Circuit:
        """The `pruned` circuit of the `size` scores that are furthest from 0."""
        return self.pruned(np.argsort(-np.abs(scores), kind="stable")[:size])

    def random(self, edges: int, rng: np.random.Generator) -> Circuit:
        """Adds edges in a random order until pruning leaves so many; a few random ones seldom connect."""
        order = rng.permutation(self.size)
        count = bisect_left(range(self.size), edges, edges, key=lambda n: len(self._connected(order[:n])))
        return self.pruned(order[:count])

    def nodes(self, circuit: Circuit) -> Int[np.ndarray, " node"]:
        """The senders that have an edge in it."""
        return np.unique(self.ends[0, circuit])

    def edges_by_head(self, circuit: Circuit) -> int:
        """Its size as MIB counts: an edge into a shared receiver is one for each head that reads it."""
        kept = set(self.nodes(circuit).tolist())
        counts = [
            len(kept.intersection(each.serves)) * (2 if each.kind == "kv" else 1)
            if each.name[0] == "a"
            else 1
            for each in self.receivers
        ]
        return int(np.take(counts, self.ends[1, circuit]).sum())


def _senders(config: ModelConfig, layer: int) -> list[Sender]:
    own, ffn = config.layer(layer), f"m{layer}"
    names = [[f"a{layer}.h{head}" for head in range(own.heads)], [ffn]]
    if experts := own.experts:
        names[1] = [f"{ffn}.e{each}" for each in range(experts.count)]
        names[1] += [f"{ffn}.shared"] * bool(experts.shared_width)
    names += [[f"{ffn}.s{each}"] for each in range(1, config.ffn_depth)]
    names += [[f"{ffn}.embedding"]] * bool(config.layer_embedding)
    return [Sender(name, layer, sublayer) for sublayer, each in enumerate(names) for name in each]


@lru_cache(maxsize=4)
def circuit_graph(config: ModelConfig) -> Graph:
    """The graph of an architecture. Refuses one whose residual stream is not a sum."""
    return Graph(config)
