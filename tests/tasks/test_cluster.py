"""A real scheduler and two worker processes on loopback."""

import os
import signal

import numpy as np
import pytest

import mxlab
from mxlab.engine.store import Store
from tests.helpers import SMALL
from tests.own import methods

distributed = pytest.importorskip("distributed")
RECIPES = {"k": "mxfp4,q4_0:center,q5_0,q8_0,none", "weights": "none,q4_0,mxfp4,q8_0"}


def test_results_agree_and_a_killed_worker_loses_and_doubles_nothing(tiny, monkeypatch, tmp_path):
    local = mxlab.sweep(tiny, **RECIPES, **SMALL)
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        with distributed.Client(cluster) as client:
            stored, put, victims = [], Store.put, list(client.run(os.getpid).values())[:1]

            def put_and_kill(self, key, piece):
                put(self, key, piece)
                stored.append(key)
                while victims:
                    os.kill(victims.pop(), signal.SIGKILL)

            monkeypatch.setattr(Store, "put", put_and_kill)
            remote = mxlab.sweep(tiny, scheduler=client, **RECIPES, **SMALL)
            assert len(stored) == len(set(stored)) == 20
        methods.define()
        own = {
            "k": "mxfp4,own,e8:pca,pairs,q4_0:forward",
            "formats": {"own": {"element": "int4", "scale": lambda b: abs(b).max(-1) / 7}},
        }
        by_address = mxlab.sweep(tiny, scheduler=cluster.scheduler_address, **own, **SMALL)
        file, filed = str(tmp_path / "gains.npy"), []
        mxlab.define_step("filed", lambda x, t: x * t, lambda y, t: y / t, lambda s: np.resize(np.load(file), s.width))
        for gains in ([1.0, 1], [1.0, 9]):
            np.save(file, gains)
            filed.append(mxlab.sweep(tiny, k="q4_0:filed", scheduler=cluster, **SMALL)["kl"][-1])
    assert filed[1] > 2 * filed[0]
    np.testing.assert_allclose(by_address["kl"], mxlab.sweep(tiny, **own, **SMALL)["kl"], rtol=1e-5)
    for name in ("kl", "ppl", "sqnr"):
        np.testing.assert_allclose(remote[name], local[name], rtol=1e-5)
    assert by_address["kl"].sel(k="mxfp4").item() == pytest.approx(local["kl"].sel(k="mxfp4", weights="none").item())
