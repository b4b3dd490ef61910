"""Tables as text: for a terminal, a spreadsheet, Markdown and LaTeX."""

import math
import re
from typing import Any

import pandas as pd
import xarray as xr

from mxlab.intervals import LEAST_CHUNKS
from mxlab.results import rows as result_rows
from mxlab.results.rows import sizes_in_play
from mxlab.results.schema import run_settings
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


def table(results: xr.Dataset) -> pd.DataFrame:
    """A sweep's or a comparison's figures, with a row for each configuration or format."""
    if "format" not in results.coords:
        return result_rows.table(results)
    results = results.drop_dims("channel", errors="ignore")
    return (results if "format" in results.dims else results.expand_dims("format")).to_dataframe()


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
        found["format"] += [result_rows.PADDED if padded == 1 else "" for padded in rows["padded"]]
    return Summary(found)


def summary(results: xr.Dataset) -> pd.DataFrame:
    """The main columns of a sweep or a comparison, as text."""
    if "format" in results.coords:
        return _comparison(results)
    rows = result_rows.table(results)
    if results.attrs.get("numerics_version") == 1 and results.sizes.get("chunk", 0) < LEAST_CHUNKS:
        # Release 0.1.0 stored errors from as few as two chunks.
        rows[["kl_se", "ppl_se", "ppl_ratio_se"]] = math.nan
    sizes = sizes_in_play(rows)
    if baseline := result_rows.quantized_baseline(results):
        rows = rows.rename({result_rows.BASELINE: f"{result_rows.BASELINE} ({baseline})"})
        sizes += ["weight_bits", "file_bytes"]
    shown: dict[str, Any] = {HEADINGS[size]: [size_text(size, value) for value in rows[size]] for size in sizes}
    if (rows["table_bytes"] >= 1e4).any():
        shown["tables MB"] = [f"{value / 1e6:.2f}" for value in rows["table_bytes"]]
    if "predict" not in run_settings(results).get("method", ""):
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
            + (" out of range" if holds == 0 else "")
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
