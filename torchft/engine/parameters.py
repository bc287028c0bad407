"""Which parameters a run trains, and the guard against a program that changes them afterwards."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from torchft.distributed.process_groups import World
from torchft.errors import UserError

Slot = tuple[nn.Module, str]  # where a parameter is: its module and attribute


class TrainedParameters:
    """The parameters that train: the model's, which are sharded, and those of a program's own objective.

    The objective's are whole on every rank, and start from rank 0's values. All go by the names that they
    have now, which would change if the program wrapped a module later. Making one is a collective.
    """

    def __init__(self, model: nn.Module, objective: nn.Module | None, world: World) -> None:
        self._model = model
        self._objective = objective
        self.of_model = _trainable(model.named_parameters())
        self.of_objective = _replicate_parameters(objective, world) if objective is not None else {}
        self._slots = _parameter_slots(model)
        self._borrowed: set[Slot] = set()

    def refuse_new_ones(self) -> None:
        """Refuse a parameter that came after the optimizer, FSDP and the checkpoints were set up.

        The model must be resharded, so that its modules hold the optimizer's tensors. A slot is a (module,
        attribute) pair. A user's wrapper that only holds one of the model's own weights in a new slot is
        allowed.
        """
        trained = {*self.of_model.values(), *self.of_objective.values()}
        owners = {getattr(*slot): slot for slot in self._slots}
        for slot, weight in _parameter_slots(self._model).items():
            if slot not in self._slots and (slot in self._borrowed or weight in owners):
                self._lend(slot, owners.get(weight))
                continue
            original = self._slots.get(slot)
            # FSDP puts other tensors in place of frozen weights for as long as they stay gathered.
            is_original = weight is original or isinstance(original, DTensor)
            if weight not in trained and (weight.requires_grad or not is_original):
                raise _added_later(self._model, weight, "trainer.model")
        if self._objective is not None:
            for weight in _own_parameters(self._objective).values():
                if weight not in trained:
                    raise _added_later(self._objective, weight, "the objective")

    def _lend(self, borrower: Slot, owner: Slot | None) -> None:
        """Keep a user's module supplied with a weight that it has taken over from one of the model's.

        FSDP puts a gathered weight into its first module only, so a hook passes it on before each call.
        """
        if owner and borrower not in self._borrowed:
            self._borrowed.add(borrower)
            module, attribute = borrower
            module.register_forward_pre_hook(lambda *_: setattr(module, attribute, getattr(*owner)))


def _trainable(named: Iterable[tuple[str, nn.Parameter]]) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in named if weight.requires_grad}


def _parameter_slots(model: nn.Module) -> dict[Slot, nn.Parameter]:
    """Return the parameter in each of the model's slots. A tied one appears once for each slot."""
    return {
        (module, name): weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
    }


def _added_later(module: nn.Module, weight: nn.Parameter, place: str) -> UserError:
    """Return the error for a parameter of `module` that the Trainer does not know. `place` names `module`."""
    name = next(name for name, each in module.named_parameters() if each is weight)
    return UserError(
        f"the parameter {name} was added to {place}, or unfrozen, after the Trainer was made, so it would "
        "not be trained, saved or exported. Give new parameters to an objective that is an nn.Module before "
        "you make the Trainer, and name base weights in adapter.also_train"
    )


def _own_parameters(objective: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that an objective trains. Sharded ones are a Trainer's, such as a teacher's."""
    weights = _trainable(objective.named_parameters("objective"))
    return {name: weight for name, weight in weights.items() if not isinstance(weight, DTensor)}


def _replicate_parameters(objective: nn.Module, world: World) -> dict[str, nn.Parameter]:
    """Move an objective that has parameters to this rank's device, and give those rank 0's values."""
    if not _own_parameters(objective):
        return {}
    if lazy := [name for name, weight in objective.named_parameters() if nn.parameter.is_lazy(weight)]:
        raise UserError(f"the objective's {lazy[0]} has no shape yet: give its layer a width")
    weights = _own_parameters(objective.to(world.device))
    world.check_same({name: list(weight.shape) for name, weight in weights.items()})
    for weight in weights.values():
        weight.data = weight.data.contiguous()
        if world.size > 1:
            dist.broadcast(weight.data, 0)
    return weights
