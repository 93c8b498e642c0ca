"""The options of `evaluate` and of its command."""

import json

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.benchmark_cases import (
    TWO_JOINTS,
    make_case,
    make_result,
)
from tests.support.format_conversion import run_command


def test_sigmas_accept_scalar_sequence_and_mapping(dataset):
    results = [make_result(TWO_JOINTS + 2, i) for i in (1, 2, 3)]
    forms = 0.2, [0.2, 0.2], np.full(2, 0.2), {"head": 0.2, "tail": 0.2}
    assert [tpd.evaluate(dataset, results, form).ap for form in forms] == pytest.approx([1] * 4)
    assert tpd.evaluate(dataset, results).ap == pytest.approx(0.3)  # its OKS is exp(-0.5), or 0.61
    with pytest.raises(
        tpd.ConfigError, match=r"^sigmas must be a number above 0 for each of the 2"
    ):
        tpd.evaluate(dataset, results, [0.1] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "crowdpos"}, "did you mean 'crowdpose'"),
        ({"protocol": "wholebody"}, "does not apply to the joints"),
        ({"protocol": "mpii", "kind": "boxes"}, "does not apply to the boxes"),
        ({"sigmas": 0.1, "kind": "boxes"}, "sigmas: applies to joints"),
        ({"pck_threshold": 0}, "pck_threshold must be"),
    ],
)
def test_invalid_option_is_rejected(dataset, options, message):
    with pytest.raises(tpd.ConfigError, match=message):
        tpd.evaluate(dataset, [], **options)


def test_placeholder_area_is_derived_and_reported(write_document):
    document, results = make_case(0)
    for annotation in document["annotations"]:
        del annotation["area"]
    expected = tpd.evaluate(tpd.TopDownDataset(write_document(document), phase="test"), results)
    for annotation in document["annotations"]:
        annotation["area"] = 1
    actual = tpd.evaluate(tpd.TopDownDataset(write_document(document), phase="test"), results)
    assert actual.ap == expected.ap > 0
    assert "`area`" in str(actual)


def test_command_prints_the_same_table(dataset, tmp_path):
    results = [make_result(TWO_JOINTS + 2, i) for i in (1, 2)]
    path = tmp_path / "results.json"
    path.write_text(json.dumps(results))
    run = run_command(
        "evaluate", dataset.settings.source, path, "--sigmas=0.1", "--protocol=crowdpose"
    )
    assert run.output == f"{tpd.evaluate(dataset, results, 0.1, protocol='crowdpose')}\n"
