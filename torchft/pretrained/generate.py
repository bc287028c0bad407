"""`torchft.generate`: a saved model's replies to a program's prompts."""

import os
from collections.abc import Sequence

import torch

from torchft.distributed.device import total_memory
from torchft.distributed.ranks import Ranks
from torchft.generation.cache import CacheBudget
from torchft.generation.generator import Generator
from torchft.generation.parsed_replies import parsed_replies
from torchft.generation.prompts import Prompts, prepare_prompts
from torchft.generation.sampling import Sampling
from torchft.metrics.replies import Reply
from torchft.model.transformer import Llama
from torchft.pretrained.saved_model import open_saved, spec_of


def generate(
    model: str | os.PathLike[str] | Llama,
    prompts: Prompts,
    *,
    max_tokens: int | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    stop: Sequence[str] = (),
    seed: int | Sequence[int] = 0,
    system: str | None = None,
) -> list[Reply]:
    """Return a reply to each prompt: a user's text, a list of turns, or a record as in the training data.

    `model` is what `load_model` takes, or what it returns. A prompt that is repeated is sampled afresh each
    time. Each reply is a `str` that also has a `finish_reason`: "stop", or "length" if it was cut. Its
    `message` is the parsed reply: a dict with `content`, and any `reasoning_content` and `tool_calls`.
    """
    sampling = Sampling(max_tokens, temperature, top_p, top_k, stop)
    if isinstance(model, torch.nn.Module):
        read, sampling = prepare_prompts(spec_of(model).text, prompts, system, sampling)
    else:
        saved = open_saved(model)
        read, sampling = prepare_prompts(saved.spec.text, prompts, system, sampling)
        model = saved.open()  # last, so that a bad prompt is refused before any weights are read
    return parsed_replies(generator_for(model), spec_of(model).text, read, sampling, seed)


def generator_for(model: Llama, ranks: Ranks | None = None) -> Generator:
    """Return a generator for a model that was loaded from disk. `ranks` share its work.

    Outside a run there is no memory plan, so the cache may take half of the memory that the weights leave.
    """
    spec = spec_of(model)
    device = next(model.parameters()).device
    memory = total_memory(device, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    spare = memory - sum(weight.nbytes for weight in model.parameters())
    budget = CacheBudget.of(model, model.lm_head.weight.dtype, spare // 2, spec.config.eval.cache_tokens)
    return Generator(model, spec.text, device, budget, ranks)
