"""How close predictions come, and what a search gains. These need pretrained models."""

import mxlab
from tests.benchmarks.timing import show

MIXED = [
    *({"kv": r} for r in ("mxfp4:rotate=32", "nvfp4", "q4_0:rotate=64", "q5_1", "mxfp6_e3m2", "mxfp8", "q8_0")),
    *({"weights": r} for r in ("nvfp4", "q4_0:imatrix:gptq", "q5_0:rotate=32", "mxfp6", "mxfp8", "q8_0")),
    *({"activations": r} for r in ("nvfp4:rotate=16", "mxfp6:rotate=32", "mxint8")),
    {"k": "q8_0", "v": "q4_0"},
    {"k": "mxfp4", "v": "mxfp8"},
    {"k": "mxfp6:rotate=32", "v": "nvfp4", "q": "q8_0"},
    {"weights": "q8_0", "activations": "q8_0"},
    {"weights": "mxfp6", "kv": "q5_1"},
    {"weights": "mxfp8", "kv": "nvfp4"},
    *({"kv": r} for r in ("mxfp4", "if4:rotate=32", "q4_1", "iq4_nl:rotate=64", "q5_0:rotate=32", "mxfp6", "mxint8")),
    *({"weights": r} for r in ("if4", "q5_1", "mxfp6_e3m2", "mxint6:rotate=32", "mxint8")),
    *({"activations": r} for r in ("mxfp8", "q5_1", "q8_0:rotate=32")),
    *({"k": r} for r in ("q4_0", "mxfp8_e5m2", "turboquant4")),
    *({"v": r} for r in ("q4_1:rotate=64", "mxfp6")),
]
SMALL_GRID = ["mxfp4", "nvfp4", "q4_0:rotate=64", "q5_0:rotate=32", "mxfp6", "q8_0"]


def accuracy(options):
    plans = [
        mxlab.plan(str(own), *({"site": s, "recipe": r} for s, r in own.items())) for own in MIXED[: options.count]
    ]
    results = mxlab.sweep(options.model, text=options.text, plan=plans, method="both", quiet=True, out=options.keep)
    rows = mxlab.table(results).query("0 < kl < 0.25")
    error, is_cache = (
        (rows["kl_predicted"] / rows["kl"] - 1).abs(),
        (rows[["weights", "activations"]] == "none").all(axis=1),
    )
    figures = {
        "configurations under 0.25": str(len(rows)),
        "Spearman": f"{rows['kl'].corr(rows['kl_predicted'], 'spearman'):.3f}",
        "median error, caches": f"{error[is_cache].median():.1%}",
        "median error, others": f"{error[~is_cache].median():.1%}",
        "inside the interval": f"{rows['kl'].between(rows['kl_predicted_low'], rows['kl_predicted_high']).mean():.0%}",
        "median half-width": f"{rows.eval('(kl_predicted_high - kl_predicted_low) / 2 / kl_predicted').median():.0%}",
    }
    show(f"Predictions on {options.model}", [figures])
    show("Spearman of each proxy", [results["proxy_spearman"].to_series().to_dict()])


def picks(options):
    """What `frontier` measures, against the best of a grid that is measured whole."""
    grid = {"k": SMALL_GRID, "v": SMALL_GRID, "text": options.text, "quiet": True, "out": options.scratch / "picks"}
    chosen = mxlab.table(mxlab.sweep(options.model, method="frontier", **grid)).query("kl > 0")
    whole = mxlab.table(mxlab.sweep(options.model, **grid)).query("kl > 0")
    rows = [
        {
            "pick": label,
            "bits": bits,
            "KL": kl,
            "over the best": f"{kl / whole.kl[whole.kv_bits <= bits].min() - 1:.1%}",
        }
        for label, bits, kl in chosen[["kv_bits", "kl"]].sort_values("kv_bits").itertuples()
    ]
    show(f"The frontier's picks among {len(whole)} configurations", rows)


def gains(options):
    for budget in ("kv_bits", "weight_bits"):
        show(
            f"{options.model}, {budget} 4.55",
            mxlab.summary(mxlab.optimize(options.model, text=options.text, quiet=True, **{budget: 4.55})),
        )
