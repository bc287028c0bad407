"""torchft beside TRL on a CPU, on the same examples, a step each in turn. docs/performance.md has the method.

python -m benchmarks.speed gsm8k_train.jsonl [lora] [full] [memory] [scaling] [start] [result]
python -m benchmarks.speed preference_dpo_en_demo.json dpo
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.speed_torchft import configure
from benchmarks.speed_turns import Job, Side, take_turns
from torchft.config import ModelConfig
from torchft.data.dataset import prepare
from torchft.data.tokenizer import load_tokenizer
from torchft.formats.source import open_source
from torchft.model.products import product

OURS, THEIRS = "speed_torchft", "speed_trl"


def read_records(path):
    text = path.read_text(encoding="utf-8")
    return (
        json.loads(text)
        if path.suffix == ".json"
        else [json.loads(line) for line in text.split("\n") if line]
    )


def tokenizer_of(model):
    return load_tokenizer(open_source(model).folder, ModelConfig(source=model))


def system_prompt(model, records, tokens):
    """Worked problems from the end of the file, as a few-shot prompt would have them."""
    tokenizer = tokenizer_of(model)
    text = "\n\n".join(f"{record['question']}\n{record['answer']}" for record in records[-32:])
    return tokenizer.decode(tokenizer.encode(text)[:tokens])


def tokenize(job, **splits):
    """Write the records for torchft, and fill its cache."""
    for split, records in splits.items():
        Path(job.folder, f"{split}.jsonl").write_text(
            "".join(json.dumps(record) + "\n" for record in records)
        )
    return prepare(configure(job).data, tokenizer_of(job.model), seed=0, pairs=job.dpo)


def write_examples(job, **splits):
    """TRL gets the very ids and labels that torchft trains on."""
    datasets = tokenize(job, **splits)
    for split in splits:
        dataset = getattr(datasets, split)
        sequences = [dataset.example(id).sequences[0] for id in dataset.ids]
        rows = [
            {
                "input_ids": s.tokens.tolist(),
                "labels": np.where(s.supervised, s.tokens.astype(int), -100).tolist(),
            }
            for s in sequences
        ]
        Path(job.folder, f"{split}-trl.json").write_text(json.dumps(rows))


def matrix_rate():
    """FLOP/s of a large fp32 product, by the faster of torch.mm and the library that torchft picks."""
    left, right, seconds = torch.randn(2048, 2048), torch.randn(2048, 2048), {torch.mm: [], product: []}
    for multiply in list(seconds) * 5:
        started = time.perf_counter()
        multiply(left, right)
        seconds[multiply].append(time.perf_counter() - started)
    return 2 * 2048**3 / min(map(median, seconds.values()))


def show(what, ours, theirs, digits=0):
    print(
        f"  {what:34} torchft {ours:9.{digits}f}   TRL {theirs:9.{digits}f}   ratio {ours / theirs:.2f}",
        flush=True,
    )


def peak_mib(side):
    return side.turns[-1]["peak"] / 2**20


def compare_steps(ours, theirs):
    (loss, *_), (their_loss, *_) = ours.values("loss"), theirs.values("loss")
    show("first-step loss", loss, their_loss, 5)
    if abs(loss - their_loss) > 1e-4 * their_loss:
        raise SystemExit("the first-step losses differ, so the two are not doing the same work")
    tokens = np.array(ours.values("tokens"))
    rates, their_rates = (tokens / side.values("seconds") for side in (ours, theirs))
    show(f"tokens/s, median of {len(tokens)} steps", median(rates), median(their_rates))
    print(f"  {'each step':34} torchft {rates.round()}   TRL {their_rates.round()}")
    show("peak resident MiB", peak_mib(ours), peak_mib(theirs))
    done, possible = median(np.array(ours.values("flops")) / ours.values("seconds")), matrix_rate()
    print(f"  torchft does {done / 1e9:.0f} GFLOP/s: {done / possible:.0%} of a large product's rate")


def throughput(job, records):
    write_examples(job, train=records[: job.steps * job.batch])
    compare_steps(*take_turns([Side(OURS, job), Side(THEIRS, job)], job.steps))


def memory(job, records):
    """TRL at batch 1 with glibc's defaults, which is its smallest; torchft as its command runs it."""
    job = replace(job, steps=1, micro_batch_tokens=512, trl_batch=1)
    write_examples(job, train=records[: job.batch])
    ours, theirs = take_turns([Side(OURS, job), Side(THEIRS, replace(job, reuse_memory=False))], 1)
    show("peak resident MiB", peak_mib(ours), peak_mib(theirs))


def scaling(job, records):
    """A step, then a step of the same examples ten times over, with nothing shared."""
    job, results = replace(job, steps=1, micro_batch_tokens=512, share=False), []
    for copies in (1, 10):
        write_examples(job, train=records[: job.batch] * copies)
        (side,) = take_turns([Side(OURS, replace(job, batch=job.batch * copies))], 1)
        results.append(np.array([*side.values("tokens"), *side.values("seconds"), peak_mib(side)]))
    for what, one, ten in zip(["tokens", "seconds", "peak resident MiB"], *results, strict=True):
        print(f"  {what:34} {one:9.1f} and {ten:9.1f}   ratio {ten / one:.2f}")


def start(job, records):
    """From starting the interpreter to the end of a first step, of one example."""
    rounds, job = job.steps, replace(job, steps=1, batch=1, trl_batch=1)
    write_examples(job, train=records)
    seconds = [
        [
            sum(turn["seconds"] for turn in take_turns([Side(name, job)], 1)[0].turns)
            for name in (OURS, THEIRS)
        ]
        for _ in range(rounds)
    ]
    show(f"seconds, median of {rounds}", *np.median(seconds, axis=0), 1)


def result(job, records, held_out):
    """A whole run: start, evaluate, train, evaluate, save. The held-out records are the file's last."""
    job = replace(job, evaluate=True)
    write_examples(job, train=records[: job.steps * job.batch], eval=records[-held_out:])
    sides = take_turns([Side(OURS, job), Side(THEIRS, job)])
    for index, moment in enumerate(["before", "after"]):
        show(f"held-out loss {moment}", *(side.values("loss", "eval")[index] for side in sides), 4)
    show("wall seconds", *(sum(turn["seconds"] for turn in side.turns) for side in sides))
    compare_steps(*sides)


def dpo(job, records, longest):
    """An epoch over the file's first short ShareGPT pairs, with each side's reference passes."""
    job, roles = replace(job, dpo=True), {"human": "user", "gpt": "assistant", "system": "system"}
    dataset = tokenize(job, train=records).train
    lengths = {id: max(len(s.tokens) for s in dataset.example(id).sequences) for id in dataset.ids}
    pairs = [records[id] for id, length in lengths.items() if length <= longest][: job.steps * job.batch]

    def chat(*turns):
        return [{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns]

    rows = [
        {
            "prompt": chat(*pair["conversations"]),
            "chosen": chat(pair["chosen"]),
            "rejected": chat(pair["rejected"]),
        }
        for pair in pairs
    ]
    Path(job.folder, "train-trl.json").write_text(json.dumps(rows))
    chosen = tokenize(job, train=rows).train
    if len(chosen) < job.steps * job.batch or chosen.longest > longest:
        raise SystemExit("the file has too few short pairs: raise --longest")
    sides = take_turns([Side(OURS, job), Side(THEIRS, job)], job.steps)
    print(f"  {len(rows)} pairs, {sum(sides[0].values('tokens'))} tokens")
    show("first-step loss", *(side.values("loss")[0] for side in sides), 5)
    show("pairs/s", *(len(rows) / sum(side.values("seconds")) for side in sides), 3)
    show("peak resident MiB", *map(peak_mib, sides))


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("works", nargs="*", default=["lora", "full"], help="default: lora full")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--system-tokens", type=int, default=0, help="of a common system prompt")
    parser.add_argument("--micro-batch-tokens", type=int, help="torchft's; default: its own choice")
    parser.add_argument("--trl-batch", type=int, default=1, help="examples in one of TRL's micro-batches")
    parser.add_argument("--held-out", type=int, default=32, help="examples, for result")
    parser.add_argument("--longest", type=int, default=256, help="tokens in a sequence, for dpo")
    args = parser.parse_args(argv)
    works = {
        "lora": throughput,
        "full": lambda job, records: throughput(replace(job, lora=False), records),
        "memory": memory,
        "scaling": scaling,
        "start": start,
        "result": lambda job, records: result(job, records, args.held_out),
        "dpo": lambda job, records: dpo(job, records, args.longest),
    }
    if not set(args.works) <= set(works):
        parser.error(f"choose from {', '.join(works)}")

    records = read_records(args.data)
    system = system_prompt(args.model, records, args.system_tokens) if args.system_tokens else None
    settings = {"system": system, "micro_batch_tokens": args.micro_batch_tokens, "trl_batch": args.trl_batch}
    for work in args.works:
        print(
            f"{work}: {args.model}, fp32, {torch.get_num_threads()} threads, torch {torch.__version__}",
            flush=True,
        )
        with tempfile.TemporaryDirectory() as folder:
            works[work](Job(args.model, folder, args.steps, args.batch, **settings), records)


if __name__ == "__main__":
    main()
