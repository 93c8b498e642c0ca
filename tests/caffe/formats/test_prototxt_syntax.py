"""The text format itself."""

import random

import pytest
from google.protobuf import text_format

from tests.support.datum_message import BlobProto, Datum
from torchpose_data import ConfigError
from torchpose_data.caffe.formats.prototxt.syntax import (
    dump_prototxt,
    parse_prototxt,
    parse_string,
    quote_string,
    read_prototxt,
)


def to_pairs(block):
    return [(f.name, "".join(f.tokens) or to_pairs(f)) for f in block.fields]


@pytest.mark.parametrize(
    "text",
    [
        "num: 2 shape { dim: 3 dim: 4 }",
        "num:2,shape:{dim:3;dim:4};",
        "# shape {\n\tnum : 2 # }\r\n\n shape\n<dim: [3, 4]>#",
        "num: 2 data: [] shape: {dim: [3] dim: [4]}",
    ],
)
def test_equivalent_spellings_parse_equal(text):
    assert text_format.Parse(text, BlobProto()) == BlobProto(num=2, shape={"dim": [3, 4]})
    assert to_pairs(parse_prototxt(text, "")) == [
        ("num", "2"),
        ("shape", [("dim", "3"), ("dim", "4")]),
    ]


def test_fields_record_line_numbers():
    net = parse_prototxt("# a\n\na: 1 b {\n  # c\n\n  c:\n 2\n}\nd: 3", "")
    assert [f.line for f in (*net.fields, *net.fields[1].fields)] == [3, 3, 9, 6]


def test_bom_and_non_utf8_comments_are_accepted(tmp_path):
    (tmp_path / "n").write_bytes(b"\xef\xbb\xbfa: 'x#' \"y\" # " + "数据".encode("gbk"))
    assert parse_string(read_prototxt(tmp_path / "n").fields[0]) == "x#y"


def test_quoted_strings_round_trip():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("\"'\\\n\t\0 {}#:7xuné数\u2028\x85😀", k=rng.randrange(8)))
        (field,) = parse_prototxt(dump_prototxt({"data": text}), "").fields
        assert parse_string(field) == text
        assert text_format.Parse(f"data: {quote_string(text)}", Datum()).data == text.encode()


def test_long_backslash_run_is_parsed():
    text = "\\" * 300_000
    assert parse_string(parse_prototxt(f"a: {quote_string(text)}", "").fields[0]) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a {\nb {\n}", "line 3: the `{` of line 1 is never closed"),
        ("a {}\n}", "line 2: expected a field's name, found '}'"),
        ("a { b: 1 >", "expected a field's name, found '>'"),
        ("a = 1", "expected `:` or `{` after a, found '='"),
        ("a:", "expected a value for a, found the end of the file"),
        ("a: [1 2]", "expected `,` or `]`"),
        ('\na: "C:\\data\\"\n', "line 2: the text .* has no closing quote"),
        ("a: \u201cb\u201d", "expected a value for a"),
        ("a\0:\0", "not UTF-8"),
        ("a {" * 100_000, "nested more than 32 deep"),
        ("a:1 " * 200_001, "more than 200,000 fields"),
        ("a" + " " * 2**21, "the limit for a line"),
    ],
    ids=lambda text: ascii(text[:12]),
)
@pytest.mark.slow
def test_syntax_error_names_line_and_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_prototxt(text, "net")


def test_oversized_file_is_rejected_without_reading(tmp_path):
    with open(tmp_path / "n", "wb") as file:
        file.truncate(2**36)
    with pytest.raises(ConfigError, match="larger than 16 MiB"):
        read_prototxt(tmp_path / "n")
