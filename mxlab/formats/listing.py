"""The catalogue as a table."""

import pandas as pd

from mxlab.formats.catalogue import ALIASES, CATALOGUE, Entry
from mxlab.formats.geometry import Geometry


def _row(name: str, entry: Entry) -> dict[str, str]:
    fmt, geometry = entry.format, Geometry(entry.format, (256, 256))
    bits = (
        f"{geometry.block_bits / 256**2:.5g}"
        if fmt.block
        else f"{fmt.element.bits} + {fmt.field_bits}/n".removesuffix(" + 0/n")
    )
    block = "x".join(map(str, fmt.block)) if isinstance(fmt.block, tuple) else str(fmt.block or "row")
    scales = {str(fmt.scale_type): fmt.fields, "tensor": fmt.tensor_scale}
    return {
        "name": name + "".join(f" ({alias})" for alias, target in ALIASES.items() if target == name),
        "bits": bits,
        "element": f"{fmt.element} and others" if getattr(fmt.scheme, "grids", ()) else str(fmt.element),
        "block": block if fmt.block or fmt.fields else "",
        "scale": " + ".join(name for name, is_stored in scales.items() if is_stored),
        "rule": str(fmt.scale) if fmt.fields else "",
        "source": entry.source,
        "checked against": entry.checked,
    }


def format_table() -> pd.DataFrame:
    """A row for each built-in format. Bits leave out the tensor scale; n is the length of a row or head."""
    return pd.DataFrame([_row(name, entry) for name, entry in CATALOGUE.items()], list(CATALOGUE))
