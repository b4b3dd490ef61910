"""What a user's `fit` is given."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxlab.errors import InputError
from mxlab.formats import traces
from mxlab.recipes.statistics import RowStatistics, Statistics
from mxlab.recipes.step import Basis, Place, require_linear
from mxlab.sites import HEAD_SITES, SITE

TRIAL_ROWS = 256
# No kind that calibration gathers: it only marks a part as one that has tables.
TABLES = "tables"


class Seen:
    """A place's statistics after the earlier steps, for all heads. `read` has the names of those asked for so far."""

    def __init__(self, statistics: Statistics, earlier: Basis) -> None:
        self.statistics, self.earlier, self.read = statistics, earlier, set[str]()
        self.get = functools.cache(self._get)

    def _get(self, name: str) -> Any:
        self.read.add(name)
        found = self._compute(name)
        return found if isinstance(found, jax.core.Tracer) else np.array(found, np.float64)

    def _compute(self, name: str) -> Any:
        own, earlier = self.statistics.of_the_tensor(), self.earlier
        if name == "peak":
            return own.moments().peak
        if name == "mean":
            return earlier.enter(jnp.asarray(own.moments().mean)) if earlier.steps else own.moments().mean
        if name == "hessian":
            return earlier.partner_products(self.statistics.hessian()) if earlier.steps else self.statistics.hessian()
        if name == "products":
            return self.get("covariance") + _outer(self.get("mean")) if earlier.steps else own.products()
        covariance = own.products() - _outer(own.moments().mean)
        return earlier.dual().partner_products(covariance) if earlier.steps else covariance

    def by_head(self) -> Iterator["Observed"]:
        return (Observed(self, head) for head in heads_of(self.statistics))


def _outer(mean: Any) -> Any:
    return mean[..., None] * mean[..., None, :]


def heads_of(statistics: Statistics) -> list[int | None]:
    return list(range(statistics.heads)) if statistics.site in HEAD_SITES else [None]


def place_of(name: str, head: int | None) -> str:
    return name if head is None else f"{name}.{head}"


class Observed:
    """One head's or one tensor's rows on the calibration text, as the step will meet them. Arrays are NumPy's.

    `place` names it, as in "layers.3.k.0" or "layers.3.mlp.input"; `site`, `layer` and `head` are its parts.
    `seed` is the run's.
    """

    def __init__(self, seen: Seen, head: int | None) -> None:
        self._seen, self.head, self.seed = seen, head, seen.earlier.seed
        self.site, self.layer = seen.statistics.site, seen.statistics.layer
        self.place = place_of(seen.statistics.place, head)

    def __repr__(self) -> str:
        return f"Statistics of {self.place}: mean, peak, products, covariance, hessian"

    def _get(self, name: str) -> Any:
        found = self._seen.get(name)
        return (found if self.head is None else found[self.head]).copy()

    @property
    def width(self) -> int:
        return self._seen.statistics.width

    @property
    def mean(self) -> np.ndarray:
        """E[x], by channel."""
        return self._get("mean")

    @property
    def peak(self) -> np.ndarray:
        """max |x|, by channel."""
        return self._get("peak")

    @property
    def products(self) -> np.ndarray:
        """E[x xᵀ]."""
        return self._get("products")

    @property
    def covariance(self) -> np.ndarray:
        return self._get("covariance")

    @property
    def hessian(self) -> np.ndarray:
        """H, for which an error δ in one row costs about δᵀ H δ, up to a factor."""
        require_hessian(self.site)
        return self._get("hessian")


def require_hessian(site: str) -> None:
    if site in SITE and SITE[site].scope == "model":
        raise InputError(f"there is no hessian at the site {site}")


def kinds_for(read: Collection[str], site: str) -> set[str]:
    """What calibration must gather for these figures of the tensor at a site."""
    if site in HEAD_SITES:
        return {"gradients" if name == "hessian" else "moments" for name in read}
    of_inputs = set(read) & {"hessian"} if site == "weights" else set(read) - {"hessian"}
    if site not in ("weights", "activations") or not of_inputs:
        return set()
    return {"moments"} if of_inputs <= {"mean", "peak"} else {"moments", "products"}


def check_can_follow(name: str, read: Collection[str], earlier: tuple[Any, ...]) -> None:
    if read:
        require_linear(earlier, name)
    if "peak" in read and earlier:
        raise InputError(f"{name} reads peak, which is known only before any step; it can't follow {earlier[0].name}")


class _Trial(RowStatistics):
    """Made-up rows, with enough noise added that their matrices have full rank."""

    def __init__(self, place: Place) -> None:
        rows = traces.sample(TRIAL_ROWS, place.shape[1])
        super().__init__(lambda: [rows], place.shape[1])
        self.site, self.place, self.layer = place.site, place.name, place.layer

    def products(self) -> Any:
        return super().products() + 0.1 * np.eye(self.width, dtype=np.float32)

    def hessian(self) -> Any:
        return self.products()[::-1, ::-1]


class _TrialSeen(Seen):
    def _compute(self, name: str) -> Any:
        found = super()._compute(name)
        return found[None] if self.statistics.site in HEAD_SITES else found


def trial(place: Place) -> Seen:
    """Stands in for calibration, so that a step's faults, size and needs are known before long work starts."""
    return _TrialSeen(_Trial(place), Basis())
