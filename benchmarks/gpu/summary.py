"""The closing tables: each part's outcome, torchft against its peers, and the targets."""

from dataclasses import dataclass

PEERS = {"peft": "lora", "liger": "lora", "unsloth": "lora", "transformers": "full"}  # and our part


@dataclass(frozen=True)
class StepResult:
    state: str  # ok, skipped or FAILED
    seconds: float
    lines: list[str]
    figures: dict[str, float]


def summarize(outcomes, *, judge):
    """Yield the lines of the closing tables. Without `judge`, no target is said to be met or missed.

    >>> lora = StepResult("ok", 60, [], {"rate": 15_000, "planner_error": 0.02})
    >>> qlora = StepResult("ok", 60, [], {"rate": 14_500, "planner_error": -0.07})
    >>> print(*list(summarize({"lora": lora, "qlora": qlora}, judge=True))[-5:], sep="\\n")
    LoRA, bf16: tokens/s              15,000   14,000   17,000  must met
    LoRA, float8: tokens/s                 -   18,000   26,000
    QLoRA, as a share of LoRA          96.7%    90.0%    95.0%  aim met
    generation: tokens/s                   -        -    8,000
    the planner's largest error         7.0%    10.0%     5.0%  must met
    """
    yield "== summary"
    for name, outcome in outcomes.items():
        yield f"{name:14}{outcome.state:8}{outcome.seconds:4.0f} s  {'; '.join(outcome.lines)}"

    figures = {name: outcome.figures for name, outcome in outcomes.items()}
    rates = {name: each["rate"] for name, each in figures.items() if "rate" in each}
    for peer, ours in PEERS.items():
        if peer in rates and ours in rates:
            speed, memory = rates[ours] / rates[peer], figures[ours]["peak"] / figures[peer]["peak"]
            yield f"{ours} against {peer}: {speed:.2f} times the speed, {memory:.2f} times the memory"

    share = rates["qlora"] / rates["lora"] if {"lora", "qlora"} <= rates.keys() else None
    errors = [abs(each["planner_error"]) for each in figures.values() if "planner_error" in each]
    yield f"\n{'targets, for 8B on an H100':30}{'measured':>10}{'must':>9}{'aim':>9}"
    for name, value, must, aim, style in [
        ("LoRA, bf16: tokens/s", rates.get("lora"), 14_000, 17_000, ",.0f"),
        ("LoRA, float8: tokens/s", rates.get("fp8"), 18_000, 26_000, ",.0f"),
        ("QLoRA, as a share of LoRA", share, 0.9, 0.95, ".1%"),
        ("generation: tokens/s", rates.get("generate"), None, 8_000, ",.0f"),
        ("the planner's largest error", max(errors, default=None), 0.1, 0.05, ".1%"),
    ]:
        measured, least = ("-" if each is None else format(each, style) for each in (value, must))
        said = f"  {verdict(value, must, aim)}" if judge and value is not None else ""
        yield f"{name:30}{measured:>10}{least:>9}{aim:9{style}}{said}"


def verdict(value, must, aim):
    """Say how a measured value stands to its two targets. Where the aim is the smaller, less is better.

    >>> [verdict(rate, must=14_000, aim=17_000) for rate in (13_000, 15_000, 17_000)]
    ['MISSED', 'must met', 'aim met']
    >>> [verdict(error, must=0.1, aim=0.05) for error in (0.2, 0.07, 0.02)]
    ['MISSED', 'must met', 'aim met']
    >>> verdict(7_000, must=None, aim=8_000)
    'below the aim'
    """
    if must is None:
        return "aim met" if value >= aim else "below the aim"
    sign = 1 if aim > must else -1  # less is better for an error
    return (
        "aim met" if sign * value >= sign * aim else "must met" if sign * value >= sign * must else "MISSED"
    )
