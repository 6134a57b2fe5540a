"""Where the config files are: in `conf/`, and in the plugins' folders."""

from pathlib import Path

from mercury.errors import MercuryError
from mercury.registry import plugin_folders

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "_conf" if (_PACKAGE / "_conf").is_dir() else _PACKAGE.parent / "conf"

TABLE = "table_"  # begins the names of the experiments that evaluate


def choices(group: str) -> dict[str, Path]:
    """A group's files, the plugins' too."""
    files: dict[str, Path] = {}
    for root in (CONF, *plugin_folders()):
        for path in sorted((root / group).glob("*.yaml")):
            if files.setdefault(path.stem, path) != path:
                raise MercuryError(f"{path} has the name of another config; rename it")
    return files
