"""Keep Hydra and Triton's interpreter from repeating work, which no result depends on.

The tests run hundreds of commands and thousands of interpreted kernels, and spent more time on
these repetitions than in Mercury. A process that a test starts has the libraries unchanged, unless
it asks for these too.
"""

import copy
import dataclasses
import functools
import io


def speed_up_hydra():
    """Parse each YAML file and each interpolation once, and compose each config once."""
    import omegaconf.base
    from hydra._internal import defaults_list
    from hydra._internal.hydra import Hydra
    from omegaconf import OmegaConf

    load, get_mode = OmegaConf.load, Hydra.get_mode
    parsed_files, modes = {}, {}

    def load_once(file):
        if not isinstance(file, io.TextIOBase):
            return load(file)
        text = file.read()
        if text not in parsed_files:
            parsed_files[text] = load(io.StringIO(text))
        return copy.deepcopy(parsed_files[text])

    def get_mode_if_set(self, config_name, overrides):
        # Hydra composes the whole config an extra time, only to see if it sets `hydra.mode`.
        # No ordinary option can do so, so the answer "it does not" holds for all their values.
        deciding = [item for item in overrides if item.lstrip("+~").startswith(_MAY_SET_MODE)]
        key = config_name, *deciding
        if key not in modes:
            modes[key] = get_mode(self, config_name, deciding)
        return None if modes[key] is None else get_mode(self, config_name, overrides)

    interpolation_map = defaults_list._create_interpolation_map

    def interpolation_map_if_read(overrides, defaults, self_added):
        # Hydra builds this for every file, and reads it only for an entry such as `${group}`.
        is_read = any(entry.is_interpolation() for entry in defaults)
        return interpolation_map(overrides, defaults, self_added) if is_read else None

    defaults_list._create_interpolation_map = interpolation_map_if_read
    OmegaConf.load = staticmethod(load_once)
    Hydra.get_mode = get_mode_if_set
    omegaconf.base.parse = functools.cache(omegaconf.base.parse)


_MAY_SET_MODE = ("hydra", "experiment")


def speed_up_triton_interpreter():
    """Patch `triton.language` once for each launch, and skip sums that are thrown away."""
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        # The interpreter calls this for a kernel, and again for every `tl.sum` and the like in it.
        # It uses the result of the first call only.
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_unpatched(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = launch_unpatched

    # Each integer operation is repeated in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
