"""Reading another project's `config.json`, with a one-line error for whatever is wrong in it."""

from typing import Any

from mercury.errors import MercuryError
from mercury.schema import Count, Index, check


class SourceConfig(dict[str, Any]):
    """The contents of a checkpoint's `config.json`. Keys that nothing asks for are ignored.

    `config[key]` raises a `MercuryError` that names a missing key.
    """

    file_name = "config.json"  # for the errors
    # These two tell apart the checkpoints whose configs are alike.
    checkpoint_name = ""  # the name of its repository or folder, in lower case
    chosen_attention: str | None = None  # the user's option `attention`

    def __missing__(self, key: str) -> Any:
        raise MercuryError(f"{self.file_name} has no '{key}'")

    def positive_int(self, key: str, default: int | None = None) -> int:
        """Return a size or a count. A `default` stands in for a key that is absent or null."""
        value = default if self.get(key) is None and default is not None else self[key]
        return check(key, value, Count)

    def token_ids(self, key: str) -> tuple[int, ...]:
        """Return the ids under `key`, which may hold one id, a list of them, or nothing."""
        return () if self.get(key) is None else check(key, self[key], tuple[Index, ...])

    def section(self, key: str) -> "SourceConfig":
        """Return the nested object under `key`, which is empty if the key is absent or null."""
        return SourceConfig(check(key, self.get(key) or {}, dict))

    def require(self, **implemented: Any) -> None:
        """Refuse the checkpoint if it uses a feature that is not implemented.

        Each keyword is a key of the config, with its one implemented value or a tuple of them. A
        key that is absent or null passes, so `key=None` means that the key must not be set.
        """
        for key, values in implemented.items():
            allowed = values if isinstance(values, tuple) else (values,)
            value = self.get(key)
            if value is not None and value not in allowed:
                raise MercuryError(f"{key}={value!r:.80} in {self.file_name} is not implemented")
