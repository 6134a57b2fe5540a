"""Give Hydra the configs that come from declarations in Python, and so have no YAML file."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

from mercury.cli.configs import CLASS_GROUPS, group_classes
from mercury.cli.options import declared_options
from mercury.schema import ByteSize, options_of


@contextlib.contextmanager
def generated_configs(config_name: str) -> Iterator[None]:
    """Add the configs to Hydra's store for the length of one command.

    `declared_options`, which conf/base.yaml includes, has the top-level options of `options.py`.
    Each plugin class that has no YAML file becomes a choice in its group. A launcher such as
    submitit copies the store to the processes that it starts.
    """
    store = ConfigStore.instance()
    store.store("declared_options", dict.fromkeys(declared_options(config_name)))
    try:
        for group in CLASS_GROUPS:
            for name, cls in group_classes(group).items():
                defaults = {key: _as_node(field.default) for key, field in options_of(cls).items()}
                store.store(name, {"name": name, **defaults}, group)
        yield
    finally:
        # The store is global, and the next command in this process may have other plugins.
        for group in CLASS_GROUPS:
            store.repo.pop(group, None)


def _as_node(default: Any) -> Any:
    """Return a field's default in a form that OmegaConf can hold."""
    if isinstance(default, ByteSize):
        return int(default)
    if isinstance(default, dict):  # A user may add keys to it with no `+`.
        return DictConfig(default, flags={"struct": False})
    if isinstance(default, list | tuple):
        return [_as_node(item) for item in default]
    return default
