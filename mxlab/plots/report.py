"""report.html: the answer, the plots, the table and the way to reproduce them, in one file."""

import base64
from collections.abc import Mapping
from pathlib import Path

import jinja2
import xarray as xr

from mxlab.intervals import LEAST_CHUNKS
from mxlab.plots.layers import BREAKDOWNS
from mxlab.results import display, rows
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


def render(results: xr.Dataset, images: Mapping[str, bytes]) -> str:
    """`images` are PNG files by plot name."""
    table = rows.table(results)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8"))
    answers = [(size, SUMMARIES[size][1], rows.choices(results, size)) for size in rows.sizes_in_play(table)]
    return template.render(
        least_chunks=LEAST_CHUNKS,
        attrs=results.attrs,
        baseline=table["ppl"].get(rows.BASELINE, float("nan")),
        answers=[answer for answer in answers if answer[2]],
        spoiled=list(table.index[table["nonfinite"] > 0]),
        agreement=results["proxy_spearman"].to_series().dropna().to_dict() if "proxy_spearman" in results else {},
        plots=[
            (next(text for start, text in CAPTIONS.items() if name.startswith(start)), base64.b64encode(image).decode())
            for name, image in images.items()
        ],
        table=display.summary(results),
        provenance={name: value for name, value in results.attrs.items() if name not in _TOO_LONG and value != ""},
        figure=display.figure,
        size_text=display.size_text,
        headings=display.HEADINGS,
    )
