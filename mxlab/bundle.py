"""The data and notebooks that ship with the package."""

from pathlib import Path


def bundled(name: str) -> Path:
    """The path of a shipped file, such as "data/capture.safetensors"."""
    package = Path(__file__).parent
    # A wheel carries them inside the package; a checkout keeps them beside it.
    return (package / "bundled" if (package / "bundled").is_dir() else package.parent) / name
