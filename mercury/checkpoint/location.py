"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from mercury.errors import MercuryError, first_line

ADAPTER_CONFIG = "adapter_config.json"  # A PEFT adapter has this in place of `config.json`.

_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(@.+)?")
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]  # These hold configs and tokenizers.
_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]  # The first that is there is read.
_MAX_LFS_POINTER_BYTES = 1024


class Location:
    """A checkpoint's folder. For a hub id, files are downloaded into it as they are needed.

    A name of the form `owner/name` or `owner/name@revision` is a hub id, unless a local folder is
    called `owner`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        match = _HUB_ID.fullmatch(name)
        is_hub_id = match is not None and not Path(match["owner"]).exists()
        repository, _, self._revision = name.partition("@")
        self.hub_id = repository if is_hub_id else None
        self._fetch(["config.json", ADAPTER_CONFIG])
        has_config = (self.folder / "config.json").is_file()
        self.is_adapter = not has_config and (self.folder / ADAPTER_CONFIG).is_file()
        if not (has_config or self.is_adapter):
            raise self._missing_config_error()

    @property
    def lasting_name(self) -> str:
        """A name that finds the same files later, and from any working directory."""
        return f"{self.hub_id}@{self._revision}" if self.hub_id else str(self.folder.absolute())

    @property
    def short_name(self) -> str:
        """The name of its repository or its folder, in lower case."""
        folder = self.folder.absolute()
        # The hub's cache keeps a model in `models--OWNER--NAME/snapshots/COMMIT`.
        return (folder.parents[1] if folder.parent.name == "snapshots" else folder).name.lower()

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the JSON object in one of the checkpoint's files, or {} if it has no such file."""
        path = self.folder / file_name
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise MercuryError(f"cannot read {path}: {first_line(error)}") from error
        if not isinstance(values, dict):
            raise MercuryError(f"{path} must hold a JSON object")
        return values

    def fetch_small_files(self) -> None:
        """Download the configs, the tokenizer and the index of the weights' shards."""
        self._fetch(_SMALL_FILES)

    def file(self, name: str) -> Path:
        """Download one file if the checkpoint has it, and return its path either way."""
        self._fetch([name])
        return self.folder / name

    def code_files(self) -> list[Path]:
        """Download the authors' Python files, which are only ever copied, and return them."""
        self._fetch(["*.py"])
        return sorted(self.folder.glob("*.py"))

    def weight_files(self) -> list[Path]:
        """Download the weights and return their files: safetensors if there are any, else pickles.

        The weights are one file, or shards that an index lists. The one file wins if both exist.
        """
        for single_file in _WEIGHT_FILES:
            weight_map = self.read_json(f"{single_file}.index.json").get("weight_map")
            names = [single_file]
            if isinstance(weight_map, dict) and not (self.folder / single_file).exists():
                names = sorted({Path(str(shard)).name for shard in weight_map.values()})
            self._fetch(names, show_progress=True)
            paths = [self.folder / name for name in names]
            for path in paths:
                if _is_lfs_pointer(path):
                    raise MercuryError(f"{path} is a Git LFS pointer; run git lfs pull")
            if weight_map or (self.folder / single_file).exists():
                return paths
        raise MercuryError(f"{self.name} has no model.safetensors and no pytorch_model.bin")

    def _missing_config_error(self) -> MercuryError:
        if (self.folder / "export/config.json").is_file():
            return MercuryError(f"{self.name} is a run; its model is {self.folder / 'export'}")
        if self.folder.exists():
            cause = "it has no config.json"
        elif (last := self.folder.parent / "checkpoints/last.ckpt").is_file():
            cause = "its run is unfinished; repeat the training command to finish it"
            cause += f", or give {last}"
        else:
            cause = "no such folder"
        return MercuryError(f"cannot load a model from {self.name}: {cause}")

    def _fetch(self, patterns: list[str], show_progress: bool = False) -> None:
        if self.hub_id is None:
            return
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        class HiddenProgress(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **{**options, "disable": True})

        try:
            folder = snapshot_download(
                self.hub_id,
                revision=self._revision or None,
                allow_patterns=[*patterns, "config.json"],  # The client warns if none matches.
                ignore_patterns=["*/*"],
                tqdm_class=None if show_progress else HiddenProgress,
            )
        except Exception as error:  # The hub client's errors have no common base class.
            raise MercuryError(
                f"{self.name} is no folder, and the hub did not give it ({type(error).__name__})"
            ) from error
        self.folder = Path(folder)
        # The folder is named after the commit. Asking for it keeps later files of the same version.
        self._revision = self.folder.name


def _is_lfs_pointer(path: Path) -> bool:
    is_small_file = path.is_file() and path.stat().st_size < _MAX_LFS_POINTER_BYTES
    return is_small_file and b"git-lfs" in path.read_bytes()


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*.json"))
