"""Which part of each prompt is computed."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.llamas import random_llama
from torchft.generation.cache import CacheBudget
from torchft.generation.prefixes import MOST_FORKS, PrefixReuse, PromptKeys
from torchft.generation.sampling import Sampling
from torchft.generation.scheduler import Request, Scheduler

PROMPTS = st.lists(st.builds(PromptKeys, st.lists(st.integers(0, 1), min_size=1, max_size=12), st.booleans()))


@given(PROMPTS, st.booleans(), st.integers(1, 12))
def test_a_state_that_cannot_rewind_is_asked_only_for_what_it_has_kept(prompts, is_sorted, most_tokens):
    prompts = sorted(prompts) if is_sorted else prompts
    reuse, kept = PrefixReuse(can_rewind=False), {}  # a state here is the keys that it has taken in
    for row, prompt in enumerate(prompts):
        keys, span = [(key, prompt.is_long) for key in prompt.keys], None
        while span is None or span.row is None:
            span = reuse.next_span(prompt, most_tokens, row, prompts[row + 1 :])
            state = (kept[span.start] if span.start else []) + keys[span.start : span.stop]
            kept = {fork: kept[fork] if fork <= span.start else state[:fork] for fork in span.forks}
            assert span.start < span.stop and len(kept) <= MOST_FORKS + 1
            assert all(prefix == keys[:fork] and fork <= span.stop for fork, prefix in kept.items())
        assert state == keys


def test_equal_tokens_with_different_share_keys_are_computed_apart():
    llama, positions = random_llama(), []
    llama.register_forward_pre_hook(lambda _, args: positions.extend(args[0].positions.tolist()))
    weight = llama.lm_head.weight
    scheduler = Scheduler(llama, weight.device, CacheBudget.of(llama, weight.dtype, 10**9))
    one_image, another = [1, 2, 2**40, 2**40, 3], [1, 2, 2**41, 2**41, 3]
    requests = [Request([1, 2, 7, 7, 3], 1, share_keys=keys) for keys in (one_image, another, one_image)]
    list(scheduler.run(requests, Sampling(), lambda _: False))
    assert positions == [0, 1, 2, 3, 4, 4, 2, 3, 4]
