"""The places in a model where a recipe can act."""

from typing import Literal, NamedTuple


class Site(NamedTuple):
    """`scope` says what has one such tensor: each cache, each attention, each input that linear layers share, each
    linear layer, or the whole model. `partner` is the site that this one is multiplied with, and whose steps it takes.
    """

    meaning: str
    scope: Literal["cache", "attention", "input", "linear", "model"]
    partner: str = ""


SITE = {
    "k": Site("the cache's keys", "cache"),
    "v": Site("the cache's values", "cache"),
    "q": Site("a round trip of the queries", "attention", partner="k"),
    "weights": Site("the blocks' linear layers", "linear"),
    "activations": Site("those layers' inputs", "input", partner="weights"),
    "embedding": Site("the token embedding, and a head tied to it unless --head is given", "model"),
    "head": Site("the output layer", "model"),
    "layer_embedding": Site("Gemma 4's second token embedding, which feeds each layer", "model"),
}
# Where fake_quantize and compare act.
ARRAY = "array"


def _with_scope(*scopes: str) -> tuple[str, ...]:
    return tuple(name for name, site in SITE.items() if site.scope in scopes)


SITES = tuple(SITE)
CACHE_SITES = _with_scope("cache")
HEAD_SITES = _with_scope("cache", "attention")
LINEAR_SITES = _with_scope("linear", "input")
TOKEN_SITES = _with_scope("cache", "attention", "input")
WEIGHT_SITES = _with_scope("linear", "model")
LAYER_SITES = _with_scope("cache", "attention", "linear", "input")
VOCABULARY_SITES = _with_scope("model")
# Those of them that calibration reaches.
END_SITES = ("embedding", "head")
