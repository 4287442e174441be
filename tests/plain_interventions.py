"""Random interventions, and what they do when made as edits of a plain model call on padded texts."""

import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from headwise.metrics import Intervention, OtherRun, intervention_sweep
from headwise.models import site_names

WITH_KEYS = ("uncapped_scores", "scores", "pattern")


def padded(texts, bos):
    rows = [[bos, *text] if bos is not None else list(text) for text in texts]
    lengths = np.array([len(row) for row in rows])
    return np.array([row + [0] * (lengths.max() - len(row)) for row in rows]), lengths


def position_first(site, value):
    return np.swapaxes(value, 1, 2) if site in WITH_KEYS else np.asarray(value)


class PlainRuns:
    def __init__(self, model, texts, bos):
        self.model, self.texts, self.bos = model, texts, bos
        self.tokens, self.lengths = padded(texts, bos)
        self.real = np.arange(self.tokens.shape[1]) < self.lengths[:, None]
        self.names = site_names(model.config)
        self.intact = model(self.tokens, capture=self.names)

    def replacement(self, value, name):
        """[text, position, unit, ...]. The units of `expert_output` are all the experts."""
        layer, _, site = name.rpartition(".")
        intact = position_first(site, self.intact.captured[name])
        if isinstance(value, OtherRun):
            other = (value.model or self.model)(padded(value.texts or self.texts, self.bos)[0], capture=name)
            return position_first(site, other.captured[name])
        if not isinstance(value, str):
            value = np.asarray(value)
            return position_first(site, value.reshape((1,) * (intact.ndim - value.ndim) + value.shape))
        if value == "mean" and site == "expert_output":
            chosen = np.asarray(self.intact.captured[f"{layer}.experts"])
            counted = self.real & (np.arange(self.real.shape[1]) >= (self.bos is not None))
            routed = [
                intact[(chosen == e) & counted[..., None]] for e in range(self.model.config.experts.count)
            ]
            return np.array([each.sum(0) / max(len(each), 1) for each in routed])[None, None]
        if value == "mean":
            return np.stack([intact[self.real[:, at], at].mean(0) for at in range(self.real.shape[1])])[None]
        return intact[::-1] if value == "resample" else 0 * intact[:1, :1, :1]  # two texts can only swap

    def edit(self, intervention, name, chosen):
        site, is_function = name.rpartition(".")[2], callable(intervention.value)
        new = None if is_function else self.replacement(intervention.value, name)
        where = np.zeros(self.real.shape, bool)
        for text, length in enumerate(self.lengths):
            positions = intervention.positions
            if isinstance(positions, list) and isinstance(positions[0], list):
                positions = positions[text]
            where[text, np.arange(length)[slice(None) if positions is None else positions]] = True
        if site == "expert_output" and isinstance(intervention.value, str) and intervention.value == "mean":
            where[:, : self.bos is not None] = False

        def apply(value):
            computed = position_first(site, intervention.value(value)) if is_function else None
            value = np.array(position_first(site, value))
            count = self.model.config.experts.count if site == "expert_output" else value.shape[2]
            units = np.arange(count) if intervention.units is None else np.ravel(intervention.units)
            full = None if is_function else np.broadcast_to(new, (*where.shape, count, *value.shape[3:]))
            for text, at in zip(*np.nonzero(where), strict=True):
                own = chosen[name][text, at] if site == "expert_output" else np.arange(count)
                places = np.flatnonzero(np.isin(own, units))
                keys = (slice(at + 1),) if site in WITH_KEYS else ()
                target = (text, at, places, *keys)
                given = computed[target] if is_function else full[(text, at, own[places], *keys)]
                value[target] = given + intervention.add * value[target]
            return jnp.asarray(position_first(site, value))

        return apply

    def logits(self, variant):
        edits, chosen = {}, {}
        for each in variant:
            for name in self.names:
                layer, _, site = name.rpartition(".")
                if site == each.site and (each.layers is None or int(layer) in each.layers):
                    edits.setdefault(name, []).append(self.edit(each, name, chosen))
        for name in self.names:
            if name.endswith(".experts"):
                output = name.replace("experts", "expert_output")
                edits.setdefault(name, []).append(lambda x, key=output: chosen.setdefault(key, np.asarray(x)))

        def in_order(functions):
            def apply(value):
                for function in functions:
                    value = function(value)
                return value

            return apply

        edit = {name: in_order(functions) for name, functions in edits.items()}
        return np.asarray(self.model(self.tokens, edit=edit).logits, np.float64)


def random_intervention(rng, plain, site, late):
    config, lengths = plain.model.config, plain.lengths
    names = [name for name in plain.names if name.rpartition(".")[2] == site]
    names = [
        name for name in names if plain.intact.captured[name].shape == plain.intact.captured[names[0]].shape
    ]
    layers = [int(name.split(".")[0]) for name in names if "." in name]
    every = None if len(names) == sum(name.rpartition(".")[2] == site for name in plain.names) else layers
    shape = list(plain.intact.captured[names[0]].shape)
    unit_axis = 1 if site in WITH_KEYS else 2
    if site == "expert_output":
        shape[2] = config.experts.count
    some_axes = [size if rng.random() < 0.6 else 1 for size in shape]
    others = OtherRun(texts=[rng.integers(1, config.vocab_size, len(text)).tolist() for text in plain.texts])
    values = ["zero", "mean", 0.25, 0.3 * rng.standard_normal(some_axes)]
    if site == "experts":
        values = [rng.integers(config.experts.count, size=some_axes)]
    if site == "router_logits":  # equal logits would leave the choice to rounding
        values = ["mean", rng.standard_normal(shape)]
    if site != "expert_output":
        values += [others, *["resample"] * (len(lengths) == 2)]
    positions = [-1, slice(-2, None), [[int(rng.integers(each // 2, each))] for each in lengths]]
    if not late:
        positions += [None, None, None, [0, -1], 0, slice(1, 4)]

    def one_of(options):
        return options[rng.integers(len(options))]

    return Intervention(
        site,
        layers=one_of([every, *([each] for each in layers)]),
        units=one_of([None, 0, rng.permutation(shape[unit_axis])[: 1 + shape[unit_axis] // 2].tolist()]),
        positions=one_of(positions),
        value=one_of(values),
        add=site != "experts" and rng.random() < 0.25,
    )


def check_random_variants(model, seed, *, swept=None, sites=None, tolerance=2e-4):
    """A sweep on `swept`, by default the same model, must equal plain calls of `model`."""
    rng = np.random.default_rng(seed)
    lengths = [[6, 6], [9, 3, 9, 5, 2], [40, 7, 40, 33, 21, 38]][seed % 3]
    texts = [rng.integers(1, model.config.vocab_size, length).tolist() for length in lengths]
    bos, late = [0, None][seed // 3 % 2], seed % 2 == 1
    plain = PlainRuns(model, texts, bos)
    sites = sites or sorted({name.rpartition(".")[2] for name in plain.names})
    variants = [[random_intervention(rng, plain, site, late)] for site in sites]
    variants += [
        [random_intervention(rng, plain, site, late) for site in rng.choice(sites, 3)] for _ in range(5)
    ]
    variants.append([])

    directions = rng.standard_normal((len(texts), model.config.vocab_size)) / model.config.vocab_size**0.5
    at = None if seed % 4 < 2 else [int(rng.integers(length)) for length in plain.lengths[:-1]] + [-1]
    options = {"bos": bos, "at": at, "data": {"direction": directions}}
    metrics = {"kl": "kl", "own": lambda intact, changed, data: (changed - intact / 2) @ data["direction"]}
    got = {
        name: intervention_sweep(swept or model, texts, variants, metric=metric, **options)
        for name, metric in metrics.items()
    }

    intact = np.asarray(plain.intact.logits, np.float64)
    for index, variant in enumerate(variants):
        changed = plain.logits(variant)
        p, q = log_softmax(intact, -1), log_softmax(changed, -1)
        wanted = {
            "kl": (np.exp(p) * (p - q)).sum(-1) / np.log(2),
            "own": np.einsum("tpv,tv->tp", changed - intact / 2, directions),
        }
        for name, values in wanted.items():
            values = np.where(plain.real, values, np.nan)
            if at is not None:
                values = values[range(len(texts)), np.array(at) % plain.lengths]
            np.testing.assert_allclose(
                got[name][:, index], values, atol=tolerance, rtol=tolerance, err_msg=f"{name} of {variant}"
            )
