"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from mercury.errors import MercuryError, first_line

_HUB_ID = re.compile(r"(\w[\w.-]*)/[\w.-]+(@.+)?")
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]


class Location:
    """`owner/name` or `owner/name@revision` is a hub id, unless `owner` is a folder here."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name).expanduser()
        match = _HUB_ID.fullmatch(name)
        on_hub = match is not None and not Path(match[1]).exists()
        repository, _, self._revision = name.partition("@")
        self.hub_id = repository if on_hub else None
        self._fetch(["config.json"])
        if not (self.folder / "config.json").is_file():
            if (self.folder / "export/config.json").is_file():
                raise MercuryError(f"{name} is a run; its model is {self.folder / 'export'}")
            cause = "it has no config.json" if self.folder.exists() else "no such folder"
            if (
                self.folder.parent / "checkpoints/last.ckpt"
            ).is_file() and not self.folder.exists():
                cause = "its run is unfinished; repeat the training command to finish it"
            raise MercuryError(f"cannot load a model from {name}: {cause}")

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / file
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise MercuryError(f"cannot read {path}: {first_line(error)}") from error
        if not isinstance(values, dict):
            raise MercuryError(f"{path} must hold a JSON object")
        return values

    def fetch_small_files(self) -> None:
        self._fetch(_SMALL_FILES)

    def weight_files(self) -> list[Path]:
        """Safetensors if there are any, and else pickles."""
        for single in ("model.safetensors", "pytorch_model.bin"):
            index = f"{single}.index.json"
            shards = self.read_json(index).get("weight_map")
            names = [single]
            if isinstance(shards, dict) and not (self.folder / single).exists():
                names = sorted({Path(str(shard)).name for shard in shards.values()})
            self._fetch(names, large=True)
            for path in (self.folder / name for name in names):
                if (
                    path.is_file()
                    and path.stat().st_size < 1024
                    and b"git-lfs" in path.read_bytes()
                ):
                    raise MercuryError(f"{path} is a Git LFS pointer; run git lfs pull")
            if shards or (self.folder / single).exists():
                return [self.folder / name for name in names]
        raise MercuryError(f"{self.name} has no model.safetensors and no pytorch_model.bin")

    def _fetch(self, patterns: list[str], large: bool = False) -> None:
        if self.hub_id is None:
            return
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        class Hidden(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **{**options, "disable": True})

        try:
            folder = snapshot_download(
                self.hub_id,
                revision=self._revision or None,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                tqdm_class=None if large else Hidden,
            )
        except Exception as error:  # the hub client has no common base for its errors
            raise MercuryError(
                f"{self.name} is no folder, and the hub did not give it ({type(error).__name__})"
            ) from error
        self.folder = Path(folder)
        self._revision = self.folder.name  # the commit, so that every file is of one version
