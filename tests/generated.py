"""python -m tests.generated: rewrite the files that come from the catalogue."""

from pathlib import Path

import mxlab

ROOT = Path(__file__).parent.parent
INTRODUCTION = """# The catalogue

Generated from `mxlab/formats/catalogue.py`. Bits leave out a tensor scale; n is the length of a row or head.
The `turboquant` formats include `rotate=head:signs`. [Formats and recipes](formats.md) has the options.

"""


def contents():
    table = mxlab.format_table()
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return {
        ROOT / "data" / "formats.csv": table.to_csv(index=False, lineterminator="\n"),
        ROOT / "docs" / "catalogue.md": INTRODUCTION + "".join(f"| {' | '.join(line)} |\n" for line in lines),
    }


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, "utf-8")
