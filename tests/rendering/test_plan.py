"""A `BatchPlan` describes a batch without reading its pixels."""

import pytest

import torchpose_data as tpd
from tests.support.synthetic import write_sources
from torchpose_data.loading.batching import Request, make_batch, plan_batch, plan_samples


@pytest.mark.parametrize(
    "dataset_class",
    [
        tpd.TopDownDataset,
        tpd.CPMDataset,
        tpd.SinglePersonCPMDataset,
        tpd.CenterNetDataset,
        tpd.HeatmapDataset,
    ],
)
def test_planning_opens_no_annotated_image(tmp_path, dataset_class):
    dataset = dataset_class(write_sources(tmp_path) / "set.json")
    for path in tmp_path.glob("*.jpg"):
        path.unlink()
    requests = [Request(dataset, index, index) for index in range(4)]
    (run,) = plan_samples(requests)
    plan = plan_batch(*run)
    assert [layer.opened_image for (layer,) in plan.layers] == [None] * 4
    assert plan.targets
    with pytest.raises(tpd.DataError, match=r"0\.jpg"):  # only rendering needs the files
        make_batch(requests)
