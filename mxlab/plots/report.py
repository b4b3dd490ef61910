"""report.html: the answer, the plots, the table and the way to reproduce them, in one file."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr

from mxlab.intervals import LEAST_CHUNKS
from mxlab.plots.layers import BREAKDOWNS
from mxlab.results import display, rows, runs
from mxlab.results.labels import BASELINE
from mxlab.results.schema import SUMMARIES

CAPTIONS = {
    "frontier": "KL against size. Rings mark the front. Bars are a standard error, or a prediction's 90% interval.",
    "predicted_vs_measured": "Predictions against measurements. Points on the diagonal agree.",
    "bit_allocation": "How the plan spends its bits.",
    "heatmap": "KL for each pair of K and V recipes.",
    "rotation_gain": "What rotation gains or loses in each layer.",
    "kl_by_position": "Whether error builds up along the context.",
    **{f"sensitivity_{by}": f"Where the recipes hurt, by {by}." for by in BREAKDOWNS},
}
_TOO_LONG = ("command", "reproduce", "definitions", "needs", "notes")


def _of_a_run(run: runs.Run) -> dict[str, Any]:
    results, table = run.results, rows.table(run.results)
    answers = [(size, SUMMARIES[size][1], rows.choices(results, size)) for size in rows.sizes_in_play(table)]
    return {
        "name": str(run),
        "baseline": results.attrs["baseline"],
        "perplexity": table["ppl"].get(BASELINE, float("nan")),
        "answers": [answer for answer in answers if answer[2]],
        "spoiled": list(table.index[table["nonfinite"] > 0]),
        "agreement": results["proxy_spearman"].to_series().dropna().to_dict() if "proxy_spearman" in results else {},
    }


def render(results: xr.Dataset, images: Mapping[str, bytes]) -> str:
    """`images` are PNG files by plot name."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8"))
    found, provenance = runs.split(results), dict[str, dict[str, None]]()
    for name, value in (pair for run in found for pair in run.results.attrs.items()):
        if name not in _TOO_LONG and value != "":
            provenance.setdefault(name, {})[str(value)] = None
    return template.render(
        least_chunks=LEAST_CHUNKS,
        attrs=results.attrs,
        runs=list(map(_of_a_run, found)),
        plots=[
            (next(text for start, text in CAPTIONS.items() if name.startswith(start)), base64.b64encode(image).decode())
            for name, image in images.items()
        ],
        table=display.summary(results),
        label_columns=len(found[0].keys) + 1,
        provenance={name: " and ".join(values) for name, values in provenance.items()},
        figure=display.figure,
        size_text=display.size_text,
        headings=display.HEADINGS,
    )
