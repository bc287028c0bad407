"""Offloading in whole runs, and the layouts for long sequences that are refused."""

import pytest

from tests.support.runs import tiny_config, train
from torchft import ConfigError, Trainer


@pytest.mark.slow
def test_an_offloaded_embedding_changes_no_bit(tmp_path):
    def losses(offload):
        options = {"adapter.rank": 4, "model.quantize": "nf4", "parallel.offload_embedding": offload}
        return [each.loss for each in train(tiny_config(tmp_path / str(offload), overrides=options))]

    assert losses(True) == losses(False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"parallel.context": 2}, r"parallel.context = 2 does not divide the number of ranks, 1"),
        ({"parallel.offload_embedding": True}, "cannot move this run's embedding: it trains"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        Trainer(tiny_config(tmp_path, overrides=overrides))
