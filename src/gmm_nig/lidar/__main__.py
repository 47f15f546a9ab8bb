"""The ``gmm-nig`` command."""

import sys
from importlib.util import find_spec

__all__ = ["main"]

_EXTRA = (
    "jinja2",
    "laspy",
    "laszip",
    "lightning",
    "matplotlib",
    "pypcd4",
    "trimesh",
    "typer",
    "yaml",
)


def main() -> None:
    missing = [name for name in _EXTRA if not find_spec(name)]
    if missing:
        sys.exit(f"gmm-nig needs {', '.join(missing)}: in its clone, pip install '.[lidar]'")
    from gmm_nig.lidar.cli import app

    try:
        app(prog_name="gmm-nig")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
