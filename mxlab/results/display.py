"""Tables as text: for a terminal, a spreadsheet, Markdown and LaTeX."""

import math
import re
from collections.abc import Callable
from typing import Any

import pandas as pd
import xarray as xr

from mxlab.intervals import LEAST_CHUNKS
from mxlab.results import rows as result_rows
from mxlab.results import runs
from mxlab.results.labels import BASELINE, PADDED
from mxlab.results.rows import sizes_in_play
from mxlab.results.schema import is_comparison
from mxlab.strings import aligned

HEADINGS = {
    "kv_bits": "K/V bits",
    "weight_bits": "weight bits",
    "activation_bits": "activation bits",
    "file_bytes": "model MB",
}


class Summary(pd.DataFrame):
    """Text that a terminal or a notebook shows with all its columns, and never as mathematics."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return self.to_html(index=False, max_rows=200, classes="tex2jax_ignore mathjax_ignore", justify="right")


def figure(value: float, digits: int = 3) -> str:
    """`digits` significant digits, without an exponent for ordinary sizes; empty for NaN."""
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    if value == 0 or not 1e-6 <= abs(value) < 1e7:
        return f"{value:.{digits}g}"
    return f"{value:.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def size_text(name: str, value: float) -> str:
    return f"{value / 1e6:.1f}" if name.endswith("bytes") else f"{value:.3f}".rstrip("0").rstrip(".")


def _with_error(value: float, error: float, digits: int) -> str:
    text = figure(value, digits)
    if not 0 < error < math.inf or "e" in text:
        return text
    # An error is never rounded to nothing.
    decimals = max(len(text.partition(".")[2]), -math.floor(math.log10(error)))
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def _stacked(results: xr.Dataset, rows_of: Callable[[xr.Dataset], pd.DataFrame]) -> pd.DataFrame:
    """Each run's rows, under its keys."""
    found = runs.split(results)
    if not found[0].keys:
        return rows_of(found[0].results)
    parts = [rows_of(run.results) for run in found]
    return pd.concat(parts, keys=[tuple(run.keys.values()) for run in found], names=list(found[0].keys))


def _compared(results: xr.Dataset) -> pd.DataFrame:
    return results.drop_dims("channel", errors="ignore").reset_coords(drop=True).to_dataframe().dropna(how="all")


def table(results: xr.Dataset) -> pd.DataFrame:
    """A sweep's or a comparison's figures, with a row for each configuration or format.

    Dimensions such as `model` and `seed` lead the index.
    """
    return _stacked(results, _compared if is_comparison(results) else result_rows.table)


def _comparison(results: xr.Dataset) -> pd.DataFrame:
    rows = table(results)
    shown = {
        "bits": rows["bits"].map(lambda bits: size_text("bits", bits)),
        "SQNR dB": rows["sqnr"].map("{:.2f}".format),
    }
    shown |= {"worst error": rows["max_error"].map(figure), "crest": rows["crest"].map("{:.2f}".format)}
    shown |= {cause: rows[f"error_{cause}"].map("{:.1%}".format) for cause in ("clipping", "flush", "scale", "grid")}
    shown |= {"NaN/Inf": rows["nonfinite"].map("{:.0f}".format)} if rows["nonfinite"].any() else {}
    found = pd.DataFrame(shown).reset_index()
    if "padded" in rows:
        found["format"] += [PADDED if padded > 0 else "" for padded in rows["padded"]]
    return Summary(found)


def _rows_to_show(results: xr.Dataset) -> pd.DataFrame:
    rows = result_rows.table(results)
    if results.attrs.get("numerics_version") == 1 and results.sizes.get("chunk", 0) < LEAST_CHUNKS:
        # Release 0.1.0 stored errors from as few as two chunks.
        rows[["kl_se", "ppl_se", "ppl_ratio_se"]] = math.nan
    baseline = result_rows.quantized_baseline(results)
    rows = rows.assign(is_baseline=rows.index == BASELINE, is_on_quantized=bool(baseline))
    return rows.rename({BASELINE: f"{BASELINE} ({baseline})"}) if baseline else rows


def summary(results: xr.Dataset) -> pd.DataFrame:
    """The main columns of a sweep or a comparison, as text."""
    if is_comparison(results):
        return _comparison(results)
    rows = _stacked(results, _rows_to_show)
    sizes = sizes_in_play(rows) + (["weight_bits", "file_bytes"] if rows["is_on_quantized"].any() else [])
    others = rows[~rows["is_baseline"]]
    shown: dict[str, Any] = {HEADINGS[size]: [size_text(size, value) for value in rows[size]] for size in sizes}
    if (rows["table_bytes"] >= 1e4).any():
        shown["tables MB"] = [f"{value / 1e6:.2f}" for value in rows["table_bytes"]]
    if others.empty or others["nonfinite"].notna().any():
        shown["KL"] = [_with_error(*pair, 3) for pair in zip(rows["kl"], rows["kl_se"], strict=True)]
        shown["perplexity"] = [
            _with_error(*pair, 6 if pair[0] < 100 else 5) for pair in zip(rows["ppl"], rows["ppl_se"], strict=True)
        ]
        shown["ratio"] = [_with_error(*pair, 4) for pair in zip(rows["ppl_ratio"], rows["ppl_ratio_se"], strict=True)]
        shown["top-1"] = [f"{value:.1%}" if value == value else "" for value in rows["top1"]]
    if rows["kl_predicted"].notna().any():
        columns = rows[["kl_predicted", "kl_predicted_low", "kl_predicted_high", "prediction_in_range"]].to_numpy()
        shown["predicted KL"] = [
            figure(kl)
            + (f" ({figure(low, 2)} to {figure(high, 2)})" if high > 0 else "")
            + (" out of range" if holds < 1 else "")
            for kl, low, high, holds in columns
        ]
    if (rows["nonfinite"] > 0).any():
        shown["NaN/Inf"] = [f"{value:.0f}" if value == value else "" for value in rows["nonfinite"]]
    return Summary(pd.DataFrame(shown, rows.index).reset_index())


def as_csv(rows: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    return rows.map(lambda x: f"'{x}" if isinstance(x, str) and re.match(r"[=+\-@\t\r]", x) else x).to_csv(
        index=False, lineterminator="\n"
    )


def as_text(shown: pd.DataFrame) -> str:
    return aligned([shown.columns, *shown.to_numpy()])


def as_markdown(shown: pd.DataFrame) -> str:
    def line(cells: Any) -> str:
        return (
            "| "
            + " | ".join(re.sub(r"([\\`*_\[\]<>|$&~@#])", r"\\\1", " ".join(str(cell).split())) for cell in cells)
            + " |"
        )

    return "\n".join([line(shown.columns), "|" + " --- |" * shown.shape[1], *map(line, shown.to_numpy())]) + "\n"


_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"±": r"$\pm$", "[": "{[}", "*": "{*}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def as_latex(shown: pd.DataFrame) -> str:
    """A tabular for the booktabs package."""
    head, *body = (
        " & ".join(str(cell).translate(str.maketrans(_LATEX)) for cell in line) + r" \\"
        for line in [shown.columns, *shown.to_numpy()]
    )
    opening = r"\begin{tabular}{l" + "r" * (shown.shape[1] - 1) + "}"
    return "\n".join([opening, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]) + "\n"
