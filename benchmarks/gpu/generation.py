"""The speed of generation, with random weights."""

import random
import time
from contextlib import suppress

from benchmarks.gpu import inputs
from benchmarks.gpu.speed import Measured
from torchft import Config
from torchft.distributed.device import peak_memory


def unequal_prompts(count, mean_length):
    """Random ids, within half of `mean_length`. Equal lengths would hide a cost for each shape."""
    draw = random.Random(0)
    lengths = [draw.randint(mean_length // 2, 3 * mean_length // 2) for _ in range(count)]
    return [[draw.randrange(256) for _ in range(length)] for length in lengths]


def generate(job):
    from torchft import Trainer
    from torchft.generation.sampling import Sampling
    from torchft.train.evaluation import generating

    sequences, length, new = (4, 8, 4) if job.tiny else (256, 64, 256)
    sections = {
        "run": {"dir": str(job.path("run"))},
        "model": {"source": str(inputs.write_model(job, inputs.LLAMA_8B)), "init": "random"},
        "adapter": {},
        "data": {"train": str(inputs.SHIPPED_CHATS)},
        "eval": {"prompts": ["Hello"]},
    }
    prompts = unequal_prompts(sequences, length)
    with suppress(Measured), Trainer(Config.from_dict(sections)) as trainer:
        with generating(trainer._run) as generator:
            generator.replies(prompts[:2], Sampling(4))  # warms up
            before, began = generator.tokens, time.perf_counter()
            generator.replies(prompts, Sampling(new))
            rate = (generator.tokens - before) / (time.perf_counter() - began)
        peak = peak_memory(inputs.DEVICE)
        job.report(
            f"{rate:,.0f} tokens/s with the prompts' time, peak {peak / 2**30:.2f} GiB", rate=rate, peak=peak
        )
        raise Measured
