import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import tokenize
from torchft.data.examples import Example, TokenSequence
from torchft.data.loader import Loader, index_sequences, sharing_pays

SEQUENCES = st.lists(st.lists(st.integers(1, 3), min_size=2, max_size=7), min_size=1, max_size=6)


def loaders(ranks, share=True):
    return [Loader(rank, ranks, 8, share, 0, torch.device("cpu")) for rank in range(ranks)]


def contents(batch):
    parts = [
        (b.example_ids, b.tokens.tolist(), b.target_labels.tolist(), b.seed) for b in batch.micro_batches
    ]
    return parts, batch.supervised_tokens.tolist(), batch.tokens


@given(SEQUENCES, st.integers(1, 3))
def test_examples_in_memory_make_the_step_that_the_cache_does(sequences, ranks):
    dataset = tokenize([{"input_ids": ids} for ids in sequences])
    for loader in loaders(ranks):
        in_memory = loader.make_step([dataset.example(id_) for id_ in dataset.ids], step=3)
        assert contents(in_memory) == contents(loader.read_step(dataset, dataset.ids, step=3))


@given(SEQUENCES, st.integers(1, 3), st.booleans())
def test_extras_follow_their_sequences_and_tokens(sequences, ranks, share):
    def example(id_, ids):
        places = np.arange(len(ids))
        sequence = TokenSequence(
            np.array(ids), places > 0, {"where": np.stack([0 * places + id_, places], 1)}
        )
        return Example(id_, (sequence,), {"id": np.array([id_])})

    examples = [example(*pair) for pair in enumerate(sequences)]
    for loader in loaders(ranks, share):
        for batch in loader.make_step(examples).micro_batches:
            batch = batch.to("cpu")
            owners, places = batch.target_extras["where"].unbind(1)
            assert batch.extras["id"].tolist() == list(batch.example_ids or [0])
            assert owners.equal(batch.extras["id"][batch.target_sequences])
            if batch.example_ids:
                assert places.equal(batch.positions[batch.target_nodes] + 1)


def test_a_gpu_shares_a_system_prompt_and_not_the_header_of_long_chats():
    def pays(common, own, device):
        sequences = (np.array([0] * common + [number] * own) for number in range(1, 9))
        examples = [Example(0, (TokenSequence(tokens, tokens > 0),)) for tokens in sequences]
        return sharing_pays(index_sequences(examples), torch.device(device))

    assert pays(30, 1000, "cpu") and not pays(30, 1000, "cuda")
    assert pays(30, 200, "cuda") and pays(200, 1000, "cuda")


def test_equal_tokens_with_different_share_keys_have_no_node_in_common():
    tokens = np.array([1, 2, 7, 7, 3, 4])  # each 7 stands for a part of an image

    def example(id_, image):
        keys = None if image is None else np.where(tokens == 7, image, tokens)
        return Example(id_, (TokenSequence(tokens, tokens == 4, share_keys=keys),))

    # Hashes that differ only in their high bits, and a negative one.
    examples = [example(*pair) for pair in enumerate([2**40 + 7, -(2**41) + 7, 2**40 + 7, None])]
    assert index_sequences(examples).shared.tolist() == [0, 2, 6, 2]
    (batch,) = Loader(0, 1, 64, True, 0, torch.device("cpu")).make_step(examples).micro_batches
    assert batch.tokens.tolist() == [1, 2, 7, 7, 3, 7, 7, 3, 7, 7, 3]
    nodes = dict(zip(batch.target_sequences.tolist(), batch.target_nodes.tolist(), strict=True))
    assert nodes[0] == nodes[2] and len(set(nodes.values())) == 3
