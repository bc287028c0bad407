"""What each objective needs of the data, the model and the optimizer. train/registry.py makes them."""

from dataclasses import dataclass
from typing import Literal

# A record is a text or a chat to learn; a chosen and a rejected reply; a labelled reply; or a prompt alone.
Form = Literal["single", "pairs", "labelled", "prompts"]


@dataclass(frozen=True)
class ObjectiveKind:
    form: Form
    lr: float  # the default where all weights train
    adapter_lr: float
    dropout: bool  # off where the loss compares with log-probabilities that were taken without it
    best: str = "loss"  # the default of eval.best
    beta: float = 0.1  # the default of train.dpo_beta


# By train.objective, or for "dpo" by train.dpo_loss.
OBJECTIVES = {
    #                        form        lr    adapter_lr, dropout
    "sft":     ObjectiveKind("single",   2e-5, 2e-4, True),
    "distill": ObjectiveKind("single",   2e-5, 2e-4, True),
    "sigmoid": ObjectiveKind("pairs",    1e-6, 1e-5, False),
    "ipo":     ObjectiveKind("pairs",    1e-6, 1e-5, False),
    "simpo":   ObjectiveKind("pairs",    1e-6, 1e-5, True, beta=2.0),  # its rewards are means over tokens
    "orpo":    ObjectiveKind("pairs",    8e-6, 8e-5, True),
    "kto":     ObjectiveKind("labelled", 1e-6, 1e-5, False),
    "grpo":    ObjectiveKind("prompts",  1e-6, 1e-5, False, best="reward"),
}  # fmt: skip


def unread_keys(objective: str, dpo_loss: str) -> dict[str, str]:
    """The keys of [train] and [data] that this objective does not read, each with the setting that would."""
    unread: dict[str, str] = {}
    if objective != "dpo":
        unread |= dict.fromkeys(["train.dpo_loss", "data.rejected"], 'train.objective = "dpo"')
    if objective not in ("dpo", "kto"):
        unread["train.dpo_beta"] = 'train.objective = "dpo" or "kto"'
    if (objective, dpo_loss) != ("dpo", "simpo"):
        unread["train.simpo_gamma"] = 'train.objective = "dpo" with train.dpo_loss = "simpo"'
    return unread
