import random

import numpy as np
import pytest

from torchpose_data.storage.text.number_lines import (
    parse_fields,
    parse_image_lines,
    read_number_lines,
)


def test_values_equal_python_floats(tmp_path):
    values = np.random.default_rng(0).normal(size=3000) * np.logspace(-8, 5, 3000)
    tokens = [form % value for value in values for form in ("%.2f", "%g", "%.18e", "%+.30f", "%d")]
    (tmp_path / "table.txt").write_text("\n".join(tokens))
    expected = np.array([float(token) for token in tokens], np.float32)
    assert np.array_equal(read_number_lines(tmp_path / "table.txt").values, expected)


def test_token_is_accepted_only_if_python_parses_it_within_the_limit():
    rng = random.Random(0)
    for _ in range(4000):
        token = "".join(rng.choices("012.-+e", k=rng.randint(1, 4)))
        try:
            is_valid = abs(float(token)) <= 1e6
        except ValueError:
            is_valid = False
        if is_valid:
            assert parse_fields(token) == [[float(token)]]
        else:
            with pytest.raises(ValueError, match="expected a number") as caught:
                parse_fields(token)
            assert repr(token) in str(caught.value)


def test_commas_join_numbers_into_fields():
    assert parse_fields(" 1 ,\t2, 3  4\t5,6") == [[1, 2, 3], [4], [5, 6]]


@pytest.mark.parametrize("text", ["1,,2", ",1", "1 2,", "1, ,2", "1_0", "inf", "\u0661", "1],[2"])
def test_stray_commas_and_other_number_syntax_are_rejected(text):
    with pytest.raises(ValueError, match="expected a number"):
        parse_fields(text)


@pytest.mark.parametrize("last_line", ["a.png 1", "a b.png 1, 2\n", "a.png\n", "a.png 01  2 \n"])
def test_block_parser_equals_line_parser(tmp_path, last_line):
    rng = random.Random(0)
    tokens = ["7", "-0.25", "1,2", "3.5,-4,100"]
    lines = [f"d\\é{i}.JPG {' '.join(rng.choices(tokens, k=1 + i % 4))}" for i in range(9000)]

    def parse(text):
        (tmp_path / "list.txt").write_text(text + last_line, encoding="utf-8")
        return parse_image_lines(
            tmp_path / "list.txt", len, lambda paths, table: [list(paths), *table[1:]]
        )

    expected = parse("".join(f"\t{line}\n" for line in lines))  # no indented line is regular
    assert (expected[0][8999], expected[1][-1]) == ("d/é8999.JPG", 9001)
    np.testing.assert_equal(parse("".join(f"{line}\n" for line in lines)), expected)
