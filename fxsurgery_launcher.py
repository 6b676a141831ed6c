"""The ``fxsurgery`` script.

Importing the package imports PyTorch, which takes seconds. This loads ``fxsurgery/cli/app.py`` on
its own, so that help and usage errors come at once.
"""

from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path


def main() -> None:
    path = Path(find_spec("fxsurgery").origin).parent / "cli" / "app.py"
    spec = spec_from_file_location("fxsurgery.cli.app", path)
    cli = module_from_spec(spec)
    spec.loader.exec_module(cli)
    cli.main()
