"""torchft beside TRL on a CPU, on the same examples, a step each in turn. docs/performance.md has the method.

python -m benchmarks.speed gsm8k_train.jsonl [lora] [full] [memory] [scaling] [start] [result]
python -m benchmarks.speed preference_dpo_en_demo.json dpo
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.speed_sides import OURS, THEIRS, Job, Side, configure, take_turns
from torchft.config import ModelConfig
from torchft.data.dataset import open_datasets
from torchft.formats.source import open_source
from torchft.kernels.matmul import matmul
from torchft.tokenizer.tokenizer import load_tokenizer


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
    return open_datasets(
        configure(job).data, tokenizer_of(job.model), seed=0, form="pairs" if job.dpo else "single"
    )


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


def matrix_rate(clock=time.perf_counter):
    """FLOP/s of a large fp32 product, by the faster of torch.mm and the library that torchft picks."""
    left, right, seconds = torch.randn(2048, 2048), torch.randn(2048, 2048), {torch.mm: [], matmul: []}
    for multiply in list(seconds) * 5:
        started = clock()
        multiply(left, right)
        seconds[multiply].append(clock() - started)
    return 2 * 2048**3 / min(map(median, seconds.values()))


def show(what, ours, theirs, digits=0):
    print(
        f"  {what:34} torchft {ours:9.{digits}f}   TRL {theirs:9.{digits}f}   ratio {ours / theirs:.2f}",
        flush=True,
    )


def peak_mib(side):
    return side.turns[-1]["peak"] / 2**20


def wall_seconds(side):
    return sum(turn["seconds"] for turn in side.turns)


def compare_steps(ours, peers, matrix_rates):
    """torchft beside the fastest of TRL's settings."""
    tokens = np.array(ours.values("tokens"))
    rates = {side: tokens / side.values("seconds") for side in [ours, *peers]}
    for side, each in rates.items():
        name = "torchft" if side is ours else f"TRL at batch {side.job.trl_batch}"
        print(f"  {name:34} {each.round()} tokens/s, median {median(each):.0f}")
        if abs(side.values("loss")[0] / ours.values("loss")[0] - 1) > 1e-4:
            raise SystemExit("the first-step losses differ, so the two are not doing the same work")
    theirs = max(peers, key=lambda side: median(rates[side]))
    show("first-step loss", ours.values("loss")[0], theirs.values("loss")[0], 5)
    show(f"tokens/s, median of {len(tokens)} steps", median(rates[ours]), median(rates[theirs]))
    show("peak resident MiB", peak_mib(ours), peak_mib(theirs))
    done = np.array(ours.values("flops")) / ours.values("seconds")
    share = median(done / matrix_rates)
    print(f"  torchft does {median(done) / 1e9:.0f} GFLOP/s: {share:.0%} of a large product's rate")


def race(job, trl_batches, steps=None):
    """torchft, TRL at each batch size, and the machine's matrix rate right after each of torchft's steps."""
    ours, matrix_rates = Side(OURS, job), []
    peers = [Side(THEIRS, replace(job, trl_batch=batch)) for batch in trl_batches]

    def after_turn(side):
        if side is ours and side.turns[-1]["event"] == "step":
            matrix_rates.append(matrix_rate(time.process_time if job.cpu_seconds else time.perf_counter))

    take_turns([ours, *peers], steps, after_turn)
    return ours, peers, matrix_rates


def throughput(job, records, trl_batches):
    write_examples(job, train=records[: job.steps * job.batch])
    compare_steps(*race(job, trl_batches, job.steps))


def memory(job, records):
    """TRL at batch 1 with glibc's defaults, which is its smallest; torchft as its command runs it."""
    job = replace(job, micro_batch_tokens=512)
    write_examples(job, train=records[: job.steps * job.batch])
    ours, theirs = take_turns([Side(OURS, job), Side(THEIRS, replace(job, reuse_memory=False))], job.steps)
    show(f"peak resident MiB, {job.steps} steps", peak_mib(ours), peak_mib(theirs))


def scaling(job, records):
    """Ten steps beside one step of all their examples, a micro-batch each in turn, with nothing shared."""
    job = replace(job, micro_batch_tokens=512, share=False, short_turns=True)
    write_examples(job, train=records[: 10 * job.batch])
    jobs = [replace(job, steps=10), replace(job, steps=1, batch=10 * job.batch)]
    small, large = [Side(OURS, each) for each in jobs]
    take_turns([small, large])

    def per_step(side):
        working = side.values("seconds", "pass") + side.values("seconds")
        peak = side.values("peak")[-1] / 2**20
        return sum(side.values("tokens")) / side.job.steps, sum(working) / side.job.steps, peak

    names = ["tokens a step", "seconds a step", "peak resident MiB"]
    for what, one, ten in zip(names, per_step(small), per_step(large), strict=True):
        print(f"  {what:34} {one:9.1f} and {ten:9.1f}   ratio {ten / one:.2f}")


def seconds_to_first_step(job, command):
    config = configure(job).replace({"export.final": False})
    file = Path(job.folder, "start.toml")
    file.write_text(config.to_toml())
    words = [sys.executable, "-m", "torchft", command, "--config", file, "--run.dir", config.run.dir]
    started = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        (seconds,) = [time.perf_counter() - started for line in process.stdout if line.startswith("step 1/")]
    return seconds


def start(job, records):
    """From starting the interpreter to the end of a first step, of one example. Round 0 warms caches."""
    rounds, job = job.steps, replace(job, steps=1, batch=1)
    write_examples(job, train=records[:64])
    seconds = [
        [
            seconds_to_first_step(job, "train"),
            seconds_to_first_step(job, "launch"),
            wall_seconds(*take_turns([Side(THEIRS, job)], 1)),
            wall_seconds(*take_turns([Side(THEIRS, job, under_torchrun=True)], 1)),
        ]
        for _ in range(1 + rounds)
    ]
    alone, launched, theirs, theirs_launched = np.median(seconds[1:], axis=0)
    show(f"`train`, median of {rounds}, seconds", alone, theirs, 1)
    show("`launch`, and TRL under torchrun", launched, theirs_launched, 1)


def result(job, records, trl_batches, held_out):
    """A whole run: start, evaluate, train, evaluate, save. The held-out records are the file's last."""
    job = replace(job, evaluate=True)
    write_examples(job, train=records[: job.steps * job.batch], eval=records[-held_out:])
    ours, peers, matrix_rates = race(job, trl_batches)
    sides = [ours, min(peers, key=wall_seconds)]
    for index, moment in enumerate(["before", "after"]):
        show(f"held-out loss {moment}", *(side.values("loss", "eval")[index] for side in sides), 4)
    show("wall seconds", *map(wall_seconds, sides))
    compare_steps(ours, peers, matrix_rates)


def dpo(job, records, trl_batches, longest):
    """An epoch over the file's first ShareGPT pairs of up to `longest` tokens, reference passes included."""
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
    ours, peers, _ = race(job, trl_batches, job.steps)
    sides = [ours, min(peers, key=lambda side: sum(side.values("seconds")))]
    print(f"  {len(rows)} pairs, {sum(sides[0].values('tokens'))} tokens")
    show("first-step loss", *(side.values("loss")[0] for side in sides), 5)
    show("last-step loss", *(side.values("loss")[-1] for side in sides), 5)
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
    parser.add_argument(
        "--trl-batch", type=int, nargs="+", default=[1], help="micro-batch sizes; TRL's fastest counts"
    )
    parser.add_argument("--cpu-seconds", action="store_true", help="in place of wall time; use one thread")
    parser.add_argument("--held-out", type=int, default=32, help="examples, for result")
    parser.add_argument("--longest", type=int, default=1024, help="tokens in a sequence, for dpo")
    args = parser.parse_args(argv)
    works = {
        "lora": lambda job, records: throughput(job, records, args.trl_batch),
        "full": lambda job, records: throughput(replace(job, lora=False), records, args.trl_batch),
        "memory": memory,
        "scaling": scaling,
        "start": start,
        "result": lambda job, records: result(job, records, args.trl_batch, args.held_out),
        "dpo": lambda job, records: dpo(job, records, args.trl_batch, args.longest),
    }
    if not set(args.works) <= set(works):
        parser.error(f"choose from {', '.join(works)}")

    records = read_records(args.data)
    system = system_prompt(args.model, records, args.system_tokens) if args.system_tokens else None
    settings = {
        "system": system,
        "micro_batch_tokens": args.micro_batch_tokens,
        "cpu_seconds": args.cpu_seconds,
    }
    for work in args.works:
        print(
            f"{work}: {args.model}, fp32, {torch.get_num_threads()} threads, torch {torch.__version__}",
            flush=True,
        )
        with tempfile.TemporaryDirectory() as folder:
            works[work](Job(args.model, folder, args.steps, args.batch, **settings), records)


if __name__ == "__main__":
    main()
