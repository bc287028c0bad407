"""The seconds of a GRPO step, with random weights, whose replies run to their limit."""

import random
from contextlib import suppress
from statistics import median

from benchmarks.gpu import inputs
from benchmarks.gpu.generation import unequal_prompts
from benchmarks.gpu.job import Failed
from benchmarks.gpu.speed import Measured
from benchmarks.gpu.timing import timed
from torchft import Config
from torchft.distributed.device import peak_memory

STEPS = 4  # of which the first warms up


def grpo(job):
    from torchft import Trainer

    prompts, length, new = (2, 8, 4) if job.tiny else (32, 256, 256)
    sections = {
        "run": {"dir": str(job.path("run"))},
        "model": {"source": str(inputs.write_model(job, inputs.LLAMA_8B)), "init": "random"},
        "adapter": {},
        "train": {"objective": "grpo", "global_batch_size": prompts, "steps": STEPS},
        "grpo": {"generations": 8, "max_tokens": new},
    }
    draw = random.Random(0)
    records = [{"input_ids": ids} for ids in unequal_prompts(prompts * STEPS, length)]
    options = {
        "train_data": records,
        "rewards": [lambda *_: draw.random()],
    }  # so that every reply is trained on
    with suppress(Measured), Trainer(Config.from_dict(sections), **options) as trainer:
        steps = trainer.steps()
        seconds, metrics = zip(*[timed(steps) for _ in range(STEPS)][1:], strict=True)
        if any(each.skipped for each in metrics):
            raise Failed("the loss or gradient was not finite")
        step, peak = median(seconds), peak_memory(inputs.DEVICE)
        sampling, gap = (
            median(x.extra[name] for x in metrics) for name in ("sampling_seconds", "log_prob_difference")
        )
        job.report(
            f"{step:.1f} s a step, {sampling:.1f} of them sampling, peak {peak / 2**30:.2f} GiB, "
            f"log-probabilities {gap:.1e} from the sampler's",
            rate=median(each.supervised_tokens for each in metrics) / step,
            peak=peak,
        )
        raise Measured
