"""Which ranks share a copy of the model. Nothing here imports torch."""

from torchft.errors import ConfigError


def check_layout(ranks: int, replicate: int) -> None:
    if ranks % replicate:
        choices = ", ".join(str(count) for count in range(1, ranks + 1) if ranks % count == 0)
        raise ConfigError(
            f"parallel.replicate = {replicate} does not divide the number of ranks, {ranks}. "
            f"These would: {choices}"
        )
