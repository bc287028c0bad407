"""Measuring a model: its loss on held-out data, and its replies to prompts."""

from dataclasses import dataclass

from torchft.config import EvalConfig
from torchft.data.dataset import Dataset
from torchft.data.loader import Loader
from torchft.model.generation import generate
from torchft.model.llama import Llama
from torchft.runs.inputs import Inputs
from torchft.sinks.metrics import EvalMetrics
from torchft.train.objectives import Objective
from torchft.train.sums import Sums


def mean_results(model: Llama, objective: Objective, dataset: Dataset, loader: Loader) -> dict[str, float]:
    """The objective's results with each example counted once. A collective, to be run without gradients."""
    sums, weight = Sums(loader.device), 0.0
    for work in loader.once_through(dataset):
        weight += float(objective.weights(work.supervised_tokens).sum())
        for batch in work.micro_batches:
            sums.add(model(batch.to(loader.device), objective))
    return {name: sum(values) / weight for name, values in sums.by_rank().items()}


@dataclass(frozen=True)
class Evaluator:
    config: EvalConfig
    inputs: Inputs
    dataset: Dataset | None
    objective: Objective
    loader: Loader

    @property
    def has_work(self) -> bool:
        return self.dataset is not None or bool(self.config.prompts)

    def run(self, model: Llama, step: int) -> EvalMetrics:
        results = mean_results(model, self.objective, self.dataset, self.loader) if self.dataset else {}
        samples = {prompt: self._reply(model, prompt) for prompt in self.config.prompts}
        return EvalMetrics(step, results.pop("loss", None), results, samples)

    def _reply(self, model: Llama, prompt: str) -> str:
        """Greedy, so that all ranks go in step: each forward is a collective."""
        ids = self.inputs.chat.prompt_ids([{"role": "user", "content": prompt}])
        reply = generate(
            model,
            ids,
            max_tokens=self.config.max_tokens,
            temperature=0,
            stop_ids=self.inputs.stop_ids,
            seed=0,
        )
        return self.inputs.tokenizer.decode(list(reply))
