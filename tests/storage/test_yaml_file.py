import math
import random
from pathlib import Path

import numpy as np
import pytest
import yaml

from torchpose_data.core.errors import ConfigError
from torchpose_data.core.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH
from torchpose_data.storage.text.yaml_file import dump_yaml, parse_yaml, read_yaml

TYPED = {"1e-3": 0.001, "1E3": 1000.0, "-.5": -0.5, "2.": 2.0, "0": 0, "-7": -7, "100_000": 100000}
TYPED |= {"true": True, "False": False, "null": None, "": None, "-.inf": -math.inf}
UNTYPED = "no yes on off y n NO 010 007 1:30 2024-01-02 2024_01_02 0x10 = 1.2.3 e5 inf".split()


@pytest.mark.parametrize(("scalar", "value"), [*TYPED.items(), *zip(UNTYPED, UNTYPED, strict=True)])
def test_only_unambiguous_scalars_are_typed(scalar, value):
    actual = parse_yaml(f"key: {scalar}", "test")["key"]
    assert (actual, type(actual)) == (value, type(value))


def test_bom_and_crlf_do_not_change_the_value(tmp_path):
    (tmp_path / "a.yaml").write_bytes("\ufeffa: é\r\nb:\r\n  - 1\r\n---\r\n".encode())
    assert read_yaml(tmp_path / "a.yaml") == {"a": "é", "b": [1]}


def test_merge_keys_match_pyyaml_and_aliases_are_copied():
    text = "a: &a {x: [1], z: 2}\nb: &b {<<: *a, z: 3}\nc: {w: 0, <<: [*b, *a]}\nd: *a"
    value = parse_yaml(text, "test")
    assert value == yaml.safe_load(text)
    value["a"]["x"].append(2)
    assert value["d"]["x"] == value["b"]["x"] == [1]


def make_alias_bomb(template):
    levels = [f"a{i}: &a{i} " + template % ", ".join([f"*a{i - 1}"] * 9) for i in range(1, 12)]
    return "\n".join(["a0: &a0 {k: v}", *levels])


REJECTED = {
    "repeat": ("a: 1\nb: 2\na: 3", "line 3: the key 'a' repeats line 1"),
    "nested repeat": ("a:\n  - {b: 1,\n     'b': 2}", "line 3: the key 'b' repeats line 2"),
    "tab": ("a:\n\tb: 1", "line 2: .*tab"),
    "later tab": ("a:\n  b: 1\n\tc: 1", "line 3: .*tab"),
    "unknown escape": ('é: 1\na: "C:\\data"', "line 2: .*Windows path"),
    "valid escape": ('éééééééééééé: 1\r\na: "C:\\new\\train"', "line 2: .*Windows path"),
    "users directory": ('a: "C:\\Users"', "Windows path"),
    "escaped quote": ('a: "data\\"\nb: 1', "line 1: .*Windows path"),
    "object": ("a: !!python/object/apply:builtins.print [1]", "tag !!python/object"),
    "recursion": ("a: &a [*a]", r"\*a needs a complete value"),
    "bomb": (make_alias_bomb("[%s]"), "200,000 values"),
    "merge bomb": (make_alias_bomb("{<<: [%s]}"), "200,000 values"),
    "text bomb": (f"a: &a {'x' * 2**20}\nb: [{'*a,' * 20}]", "16 MiB"),
    "deep": ("[" * 1_000_000, "nest(ed|ing)"),
    "deep by alias": (f"- &a {'[' * 20}{']' * 20}\n- {'[' * 20}*a{']' * 20}", "nested"),
    "large": ("#" * (MAX_CONFIG_BYTES + 1), "16 MiB"),
    "two documents": ("a: 1\n---\na: 2", "line 3: a second document"),
    "list as key": ("[a]: 1", "a key must be"),
    "merged number": ("<<: 1", "takes a mapping"),
    "unclosed": ("a: [1,\nb: 2", "not valid YAML.*from line 1"),
    "control": ("a: \0", "not plain text"),
}


@pytest.mark.parametrize("case", REJECTED)
def test_error_names_the_location_and_cause(case):
    text, message = REJECTED[case]
    with pytest.raises(ConfigError, match=f"^here.*{message}"):
        parse_yaml(text, "here")


def test_unambiguous_backslashes_are_preserved():
    text = r"""[C:\new, 'C:\new', "C:\\new"]"""
    assert parse_yaml(text, "test") == ["C:\\new"] * 3


def test_nesting_at_the_limit_is_accepted():
    text = "[" * MAX_CONFIG_DEPTH + "1" + "]" * MAX_CONFIG_DEPTH
    assert str(parse_yaml(text, "test")) == text


def test_unreadable_file_error_names_the_file(tmp_path):
    (tmp_path / "wide.yaml").write_text("a: 1", encoding="utf-16")
    for name, message in [("wide.yaml", "UTF-8"), ("gone.yaml", "No such file"), ("", "directory")]:
        with pytest.raises(ConfigError, match=f"{name}: .*{message}"):
            read_yaml(tmp_path / name)


def test_any_string_round_trips_as_value_and_key():
    rng = random.Random(0)
    characters = "01e.-_:, \t\n\r\\\"'#&*<[{?ntxé\x85\xa0\u2028\ufeff\0😀"
    texts = ["".join(rng.choices(characters, k=rng.randrange(7))) for _ in range(1500)]
    texts += [*TYPED, *UNTYPED, "<<", "C:\\new\t"]
    value = {"list": texts, "keys": {text: text for text in texts}}
    assert parse_yaml(dump_yaml(value), "test") == value


def test_python_values_are_dumped_without_tags():
    value = {"z": (1e-5, 1e20), "a": Path("x"), "n": np.arange(2), "f": np.float32(0.5), "e": {}}
    assert dump_yaml(value) == "z: [1.0e-05, 1.0e+20]\na: x\nn: [0, 1]\nf: 0.5\ne: {}\n"
    with pytest.raises(ConfigError, match="cannot be written"):
        dump_yaml({"a": print})


def test_random_text_parses_or_raises_config_error():
    rng = random.Random(0)
    fragments = [*"[]{},\n\t\"'\\?|>%#!é\ud800", *": |- |&a |*a |<<: |  |a|1|---|!!str ".split("|")]
    outcomes = set()
    for _ in range(5000):
        try:
            outcomes.add(
                type(parse_yaml("".join(rng.choices(fragments, k=rng.randrange(12))), "t"))
            )
        except ConfigError:
            outcomes.add(ConfigError)
    assert outcomes == {ConfigError, dict, list, str, int, type(None)}
