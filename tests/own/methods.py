"""Methods as a researcher would write them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

import mxlab


def nearest_e8(x):
    """Conway and Sloane's rule: the nearer of the best points of D8 and of D8 + ½."""

    def nearest_d8(x):
        z = jnp.round(x)
        worst = jax.nn.one_hot(jnp.abs(x - z).argmax(-1), 8)
        return z + worst * jnp.where(x > z, 1, -1) * (z.sum(-1, keepdims=True) % 2)

    whole, half = nearest_d8(x), nearest_d8(x - 0.5) + 0.5
    return jnp.where(((x - whole) ** 2).sum(-1, keepdims=True) <= ((x - half) ** 2).sum(-1, keepdims=True), whole, half)


def e8(blocks):
    step = jnp.abs(blocks).max(-1, keepdims=True) / 4
    return nearest_e8(blocks / step) * step


def dct_matrix(width):
    return scipy.fft.dct(np.eye(width), norm="ortho").astype(np.float32)


def principal_axes(statistics):
    return {"mean": statistics.mean, "axes": np.linalg.eigh(statistics.covariance)[1]}


def feed_error_forward(x, context):
    """GPTQ as its paper has it, with the inverse's Cholesky factor, and columns in their own order."""
    factor = jnp.linalg.cholesky(jnp.linalg.inv(context.hessian)).T

    def column(index, x):
        error = (x[:, index] - context.nearest(x[:, index], index)) / factor[index, index]
        return x - jnp.outer(error, jnp.where(jnp.arange(len(factor)) > index, factor[index], 0))

    return jax.lax.fori_loop(0, x.shape[1], column, x)


PAIRS = [(a + b / 4, b) for a, b in itertools.product((-1.5, -0.5, 0.5, 1.5), repeat=2)]


def define():
    mxlab.define_format("e8", round_trip=e8, block=8, bits=4.5)
    mxlab.define_format("pairs", element=PAIRS, block=32)
    mxlab.define_step(
        "dct", enter=lambda x, _: x @ dct_matrix(x.shape[-1]), leave=lambda y, _: y @ dct_matrix(y.shape[-1]).T
    )
    mxlab.define_step(
        "pca",
        enter=lambda x, tables: (x - tables["mean"]) @ tables["axes"],
        leave=lambda y, tables: y @ tables["axes"].T + tables["mean"],
        fit=principal_axes,
    )
    mxlab.define_step("compand", enter=lambda x, _: jnp.arcsinh(x), leave=lambda y, _: jnp.sinh(y))
    mxlab.define_rounding("forward", feed_error_forward)
