"""What a setting accepts, and the one line that refuses the rest."""

import dataclasses
import enum
import fractions
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pytest

from mercury.errors import MercuryError
from mercury.schema import (
    ByteSize,
    Checked,
    Count,
    Fraction,
    Positive,
    Range,
    Seed,
    build,
    build_named,
    check,
    unchecked_fields,
)


@dataclasses.dataclass(frozen=True)
class Inner(Checked):
    size: Count
    rate: float = 0.5


@dataclasses.dataclass(frozen=True)
class Outer(Checked):
    inner: Inner | None = None
    tags: tuple[str, ...] = ()


class Level(enum.IntEnum):
    HIGH = 2


Mode = Literal["exact", "none"]


@pytest.mark.parametrize(
    ("hint", "value", "wanted"),
    [
        (int, 3, 3),
        (int, np.int64(3), 3),
        (int, Level.HIGH, 2),
        (Seed, np.uint64(2**64 - 1), 2**64 - 1),
        (float, 3, 3.0),
        (float, np.float32(0.5), 0.5),
        (float, np.float64(0.5), 0.5),
        (Positive, np.int8(2), 2.0),
        (float, fractions.Fraction(1, 4), 0.25),
        (Fraction, 0, 0.0),
        (bool, False, False),
        (str, "a\udcff", "a\udcff"),
        (Count | None, None, None),
        (Mode | None, "none", "none"),
        (tuple[str, ...], "ab", ("ab",)),
        (tuple[Count, ...], [1, np.int32(2)], (1, 2)),
        (tuple[Count, ...] | None, 4, (4,)),
        (dict[str, Any], {1: None}, {1: None}),
        (object, [1], [1]),
        (ByteSize, "1.5KiB", ByteSize(1536)),
        (ByteSize | None, 2000, ByteSize(2000)),
        (Inner, {"size": 2}, Inner(2)),
        (Inner, Inner(2), Inner(2)),
        (Path, Path("a"), Path("a")),
    ],
)
def test_a_good_value_comes_back_as_the_plain_type(hint, value, wanted):
    found = check("x", value, hint)
    assert (found, type(found), repr(found)) == (wanted, type(wanted), repr(wanted))


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (int, "3", "x must be a whole number, got '3'"),
        (int, True, "x must be a whole number, got True"),
        (int, np.True_, "x must be a whole number, got np.True_"),
        (int, 3.0, "x must be a whole number, got 3.0"),
        (int, None, "x must be a whole number, got None"),
        (int, 10**400, f"x must be a whole number, got {10**199}"),
        (float, True, "x must be a finite number, got True"),
        (float, np.True_, "x must be a finite number, got np.True_"),
        (float, "0.5", "x must be a finite number, got '0.5'"),
        (float, np.array([0.5]), "x must be a finite number, got array([0.5])"),
        (float, float("nan"), "x must be a finite number, got nan"),
        (Positive, float("inf"), "x must be a finite number, got inf"),
        (float, 10**400, f"x must be a finite number, got {10**199}"),
        (bool, 1, "x must be true or false, got 1"),
        (str, 7, "x must be text, got 7"),
        (str | None, b"a", "x must be text, got b'a'"),
        (dict | None, [], "x must be a mapping, got []"),
        (Count, 0, "x must be at least 1, got 0"),
        (Count | None, np.int64(-1), "x must be at least 1, got -1"),
        (Positive, 0, "x must be above 0, got 0.0"),
        (Fraction, 1, "x must be in [0, 1), got 1.0"),
        (Seed, 2**64, f"x must be in [0, {2**64}), got {2**64}"),
        (Annotated[float, Range(0, 1, "(]")], 0, "x must be in (0, 1], got 0.0"),
        (Mode, "exakt", "unknown x 'exakt'; did you mean 'exact'?"),
        (Mode | None, [3], "unknown x '[3]'; choose from exact, none"),
        (Mode, "\udcff", "unknown x '\udcff'; choose from exact, none"),
        (tuple[str, ...], ["a", 1], "x must be text, got 1"),
        (tuple[Count, ...], 0, "x must be at least 1, got 0"),
        (ByteSize, "big", "x must be a size such as 80GB or 512MiB, got 'big'"),
        (ByteSize, 0, "x must be a size such as 80GB or 512MiB, got 0"),
        (Inner, 3, "x must be a mapping, got 3"),
        (Inner, {}, "x.size is required"),
        (Inner, {"size": None}, "x.size is required"),
        (Inner, {"sise": 1}, "unknown option 'x.sise'; did you mean 'x.size'?"),
        (Inner, {"\udcff": 1}, "unknown option 'x.\udcff'; the manual and --help list them"),
        (Outer, {"inner": {"size": 0}}, "x.inner.size must be at least 1, got 0"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_value_gets_one_line(hint, value, message):
    with pytest.raises(MercuryError) as raised:
        check("x", value, hint)
    assert str(raised.value) == message


def test_a_class_checks_and_converts_its_fields_however_it_is_made():
    wanted = Outer(Inner(2, 1.0), ("a",))
    assert Outer({"size": 2, "rate": 1}, "a") == wanted
    assert build(Outer, {"inner": {"size": 2, "rate": 1}, "tags": ["a"]}) == wanted
    assert build_named("kind", {"a": Inner}, {"name": "a", "size": 2}) == Inner(2)
    with pytest.raises(MercuryError, match=r"^size must be at least 1, got 0$"):
        dataclasses.replace(Inner(1), size=0)
    with pytest.raises(MercuryError, match=r"^kind\.rate must be a finite number, got None$"):
        build_named("kind", {"a": Inner}, {"name": "a", "size": 2, "rate": None})
    with pytest.raises(MercuryError, match=r"^unknown kind 'b'; choose from a$"):
        build_named("kind", {"a": Inner}, {"name": "b"})


@pytest.mark.parametrize(
    ("hint", "value", "wanted"),
    [
        (list[Count], (1, np.int64(2)), [1, 2]),
        (list[str], "ab", ["ab"]),
        (list[Inner], [{"size": 1}], [Inner(1)]),
        (tuple[int, str], [1, "a"], (1, "a")),
        (dict[str, Positive], {"a": 1}, {"a": 1.0}),
        (float | int, 3, 3),
        (int | float, 3.0, 3.0),
        (str | list[int] | None, "a", "a"),
        (str | list[int] | None, [1], [1]),
        (str | list[int] | None, None, None),
        (Literal["auto"] | Count, "auto", "auto"),
        (Literal["auto"] | Count, 2, 2),
        (str | Inner, {"size": 1}, Inner(1)),
    ],
)
def test_lists_and_unions(hint, value, wanted):
    assert repr(check("x", value, hint)) == repr(wanted)


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (list[Count], [1, 0], "x must be at least 1, got 0"),
        (int | str, 0.5, "x must be a whole number or text, got 0.5"),
        (int | str, True, "x must be a whole number or text, got True"),
        (Literal["auto"] | Count, "many", "x must be 'auto' or a whole number, got 'many'"),
        (Literal["auto"] | Count, 0, "x must be at least 1, got 0"),
        (str | list[int], [1, "a"], "x must be a whole number, got 'a'"),
        (str | Inner, {"size": 0}, "x.size must be at least 1, got 0"),
    ],
)
def test_a_bad_list_or_union_gets_one_line(hint, value, message):
    with pytest.raises(MercuryError) as raised:
        check("x", value, hint)
    assert str(raised.value) == message


def test_a_plugins_fields_must_be_writable_as_yaml():
    fields = {"a": list[Count] | str | None, "b": tuple[float, ...], "c": Path, "d": list[Path]}
    assert unchecked_fields(dataclasses.make_dataclass("Plugin", fields.items())) == ["c", "d"]
