"""Caches within free memory, the check at the start, and what stays on the device."""

from types import SimpleNamespace

import jax
import pytest
import xarray as xr

import mxlab
from mxlab.engine import gathering, memory, room
from mxlab.engine.quantized import QuantizedBlock
from mxlab.engine.setup import Setup
from mxlab.models import decoder, families, synthetic
from mxlab.models.model import open_model
from mxlab.recipes import roundings
from tests.benchmarks.models import QWEN3_8B
from tests.helpers import SMALL, experiment_of

LARGE = families.from_config(synthetic.SMALL | QWEN3_8B)


def card(gigabytes):
    return SimpleNamespace(platform="gpu", device_kind="card", memory_stats=lambda: {"bytes_limit": gigabytes * 10**9})


def test_a_large_card_keeps_a_large_model_and_a_cpu_keeps_a_layer(monkeypatch):
    monkeypatch.setattr(room, "free_on_host", lambda: 500 * 10**9)
    layer = 4 * (2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 12288 * 4096)
    on_a_card, on_a_cpu = room.Room(card(64), LARGE), room.Room(jax.devices("cpu")[0], LARGE)
    on_a_card.reserve(3e9)
    assert on_a_card.budget("weights") > 4 * 8.2e9
    assert layer < on_a_cpu.budget("decoded weights") < on_a_cpu.budget("weights") < 2 * layer
    on_a_card.reserve(60e9)
    assert sum(map(on_a_card.budget, room.CLAIMS)) < 4e9


def test_several_cards_do_not_pool_their_memory_and_the_host_counts(tiny, monkeypatch):
    setup = Setup(open_model(tiny), devices=[card(8)] * 4)
    with pytest.raises(mxlab.InputError, match=r"9\.0 GB of memory on each card, and 8\.0 GB is free"):
        memory.require(setup, memory.Need(9e9), "")
    one = Setup(open_model(tiny), devices=[card(8)])
    shared, alone = (memory.needed_bytes(own, (8, 512), None).device for own in (setup, one))
    assert alone / 4 < shared < alone / 2
    monkeypatch.setattr(room, "free_on_host", lambda: 10**9)
    with pytest.raises(mxlab.InputError, match="of the host's memory"):
        memory.require(setup, memory.Need(1e9, 2e9), "")


def test_with_no_room_for_caches_the_numbers_are_the_same_and_gptq_runs_once(square, monkeypatch):
    monkeypatch.setattr("mxlab.engine.setup.BATCH_TOKENS", 64)
    settings = {"weights": "q4_0:gptq", "k": "none,q4_0:center", **SMALL}
    roomy = mxlab.sweep(square, **settings)
    monkeypatch.setattr(room.Room, "budget", lambda *_: 0)
    calls, encode = [], roundings.encode
    monkeypatch.setattr(roundings, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    xr.testing.assert_identical(mxlab.sweep(square, **settings), roomy)
    assert len(calls) == 2 * 7


def test_a_layer_reads_nothing_back_from_the_device(square):
    """A traced value has nothing to read, so any such attempt raises."""
    experiment = experiment_of(square)
    state = decoder.embed(experiment.model, experiment.chunks)
    configuration = experiment.uniform({"k": "q4_0:center", "activations": "q8_0", "weights": "q4_0"})

    def measured(state):
        block = QuantizedBlock(experiment.quantizers, configuration, 0, 0)
        return block(state).hidden, [tally for _, tally in block.tallies], block.attention_errors

    def calibrated(state):
        wanted = [
            gathering.Wanted(*own) for own in [("moments", "cache"), ("moments", "inputs"), ("products", "inputs")]
        ]
        block = gathering.Gathering(experiment.setup, 0, wanted, 64)
        return block(state).hidden, block.found

    for layer in (measured, calibrated):
        real = layer(state)
        assert jax.tree.structure(jax.eval_shape(layer, state)) == jax.tree.structure(real)


def test_a_cache_s_calibration_keeps_nothing_of_the_linear_layers(tmp_path, monkeypatch):
    monkeypatch.setattr("mxlab.plots.gallery.write_plots", lambda *_: {})
    model = synthetic.write_checkpoint(tmp_path / "model", intermediate_size=4096)
    mxlab.sweep(model, k="nvfp4:center", out=tmp_path / "out", **SMALL)
    one_mlp_s_extremes = gathering.EXTREME_TOKENS * 4096 * 4
    assert sum(path.stat().st_size for path in (tmp_path / "out/pieces").iterdir()) < 1.5 * one_mlp_s_extremes
