"""The ``gmm-nig`` command."""

import sys
import warnings
from importlib.util import find_spec

__all__ = ["main"]

_EXTRA = "click jinja2 laspy laszip lightning matplotlib pypcd4 trimesh yaml"


def main() -> None:
    if missing := [name for name in _EXTRA.split() if not find_spec(name)]:
        sys.exit(f"gmm-nig needs {', '.join(missing)}: in its clone, pip install '.[lidar]'")
    from gmm_nig.lidar.cli import app
    from gmm_nig.lidar.progress import announce

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: announce(f"warning: {message}")
        try:
            app(prog_name="gmm-nig")
        except (ValueError, OSError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
