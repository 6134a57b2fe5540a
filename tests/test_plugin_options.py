"""Options that are declared in Python, built in or by a plugin, on the command line."""

import dataclasses
import re

import pytest
import yaml
from helpers import mercury_cli, refusal

from mercury import registry
from mercury.cli.launch import launch
from mercury.cli.options import with_grouped_options
from mercury.engine.options import BUILT_IN_OPTIONS
from mercury.schema import ByteSize, Checked, Count, option

GENERATING = ["sample", "evaluate", "serve", "tune", "calibrate", "export-triton"]


@pytest.fixture
def plugin(monkeypatch):
    """Return a function that adds a class with these fields, for one test."""
    monkeypatch.setattr(registry, "_REGISTRIES", {})

    def add(kind, **fields):
        fields = [(name, *declaration) for name, declaration in fields.items()]
        cls = dataclasses.make_dataclass("Mine", fields, bases=(Checked,), frozen=True)
        registry.Registry(kind).add("mine", cls, "my_plugin")

    return add


def values_of(command, *arguments):
    jobs = []
    launch(command, list(arguments), jobs.append)
    return [job.values for job in jobs]


def help_of(capsys, *arguments):
    mercury_cli(*arguments, "--help")
    return re.sub(r"\s+", " ", capsys.readouterr().out)


@pytest.mark.parametrize("command", GENERATING)
def test_every_decoding_option_is_composed_and_shown(command, capsys):
    mercury_cli(command, "temperature=0", "--cfg", "job")
    composed = yaml.safe_load(capsys.readouterr().out)
    wanted = dict.fromkeys(BUILT_IN_OPTIONS) | {"temperature": 0}
    assert {name: composed[name] for name in wanted} == wanted
    page = help_of(capsys, command)
    assert f"top_p=null {BUILT_IN_OPTIONS['top_p'].help} (0.95)" in page
    assert all(f" {name}=null " in page for name in BUILT_IN_OPTIONS)


def test_a_samplers_and_a_familys_options_need_no_plus(plugin, capsys, tmp_path):
    plugin("sampler", patience=(Count, option(2, "passes to wait")))
    plugin("family", window=(Count, option(8, "tokens in view")), unset=(bool, False))
    swept = values_of("evaluate", "-m", "patience=3,4", "window=5", f"run_dir={tmp_path}")
    grouped = [with_grouped_options(values) for values in swept]
    assert [values["decoding"] for values in grouped] == [{"patience": 3}, {"patience": 4}]
    assert grouped[0]["family_options"] == {"window": 5} and "window" not in grouped[0]
    assert values_of("train", "patience=3")[0]["patience"] == 3
    page = help_of(capsys, "sample")
    assert "patience=null for sampler=mine: passes to wait (2)" in page
    assert "from plugins, mine" in page
    assert "window=null for family=mine: tokens in view (8)" in help_of(capsys, "export")
    assert "did you mean 'patience'" in refusal("sample", "patiense=1")


@pytest.mark.parametrize("group", ["schedule", "task"])
def test_a_class_is_a_choice_until_a_file_takes_its_name(
    group, plugin, capsys, tmp_path, monkeypatch
):
    plugin(
        group,
        power=(float, option(2.0, "the exponent")),
        words=(tuple[str, ...], ("a", "b")),
        memory=(ByteSize, ByteSize(5)),
        extra=(dict, dataclasses.field(default_factory=dict)),
    )
    (values,) = values_of("train", f"{group}=mine", f"{group}.power=3", f"{group}.extra.a=1")
    wanted = {"name": "mine", "power": 3, "words": ["a", "b"], "memory": 5, "extra": {"a": 1}}
    assert values[group] == wanted
    page = help_of(capsys, "train", f"{group}=mine")
    assert f", mine {group}.power=2.0 the exponent {group}.words=[a,b]" in page
    assert "did you mean 'mine'" in refusal("train", f"{group}=mien")
    assert f"did you mean '{group}.power'" in refusal("train", f"{group}=mine", f"{group}.pwer=1")

    monkeypatch.setenv("MERCURY_PLUGINS", str(tmp_path))
    monkeypatch.setattr(registry.sys, "path", list(registry.sys.path))
    (tmp_path / group).mkdir()
    (tmp_path / group / "mine.yaml").write_text("name: mine\npower: 7\n")
    assert values_of("train", f"{group}=mine")[0][group] == {"name": "mine", "power": 7}
    assert f"{group}.power=7 the exponent" in help_of(capsys, "train", f"{group}=mine")


@pytest.mark.parametrize(
    ("kind", "name", "command"),
    [
        ("sampler", "port", "serve"),
        ("sampler", "prompt", "sample"),
        ("sampler", "schedule", "sample"),
        ("sampler", "data", "train"),
        ("family", "temperature", "evaluate"),
        ("family", "dtype", "export"),
    ],
)
def test_a_name_that_is_taken_is_refused(plugin, kind, name, command):
    plugin(kind, **{name: (int, 1)})
    for flags in (["--help"], ["--cfg", "job"]):
        assert f"option '{name}', and mercury {command} already uses" in refusal(command, *flags)
