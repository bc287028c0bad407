"""Context parallelism and offloading in whole runs. benchmarks/context_parallel.py has the grid."""

import pytest

from benchmarks import context_parallel
from tests.support.runs import tiny_config, train
from torchft import ConfigError, Trainer


@pytest.mark.slow
def test_runs_follow_one_rank_and_resume_under_another_context(tmp_path):
    errors = context_parallel.compare(tmp_path, 4, context_parallel.ONE_OF_EACH)
    assert len(errors) == 4 and max(errors.values()) < 1e-4, errors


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
