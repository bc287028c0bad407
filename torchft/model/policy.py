"""Which dtype policy a model gets on a device, and which ones it cannot have there."""

from torchft.config import Config
from torchft.errors import ConfigError
from torchft.model import float8
from torchft.model.args import ModelArgs
from torchft.model.linear import linears
from torchft.model.targets import bare_model
from torchft.precision import DTYPES, POLICIES, DtypePolicy, DtypeSupport


def overflowing_family(args: ModelArgs) -> str | None:
    """Name the model's family, if its activations grow past 65,504, the largest value of fp16."""
    if args.architecture == "gemma4" or (args.post_norm and args.zero_centered_norm):
        return "Gemma"
    return "gpt-oss" if args.attention_sinks else None


def automatic_policy(args: ModelArgs | None, support: DtypeSupport) -> DtypePolicy:
    """Choose the policy that "auto" stands for. `args` is None for a model of unknown shape."""
    policy = POLICIES[support.default_policy]
    return POLICIES["fp32"] if policy_fault(policy, args, support) else policy


def precision_settings(config: Config, args: ModelArgs | None, support: DtypeSupport) -> dict[str, str]:
    """Return the values of the [precision] keys that policy = "auto" stands for, or nothing under another."""
    if config.precision.policy != "auto":
        return {}
    name = automatic_policy(args, support).name
    chosen = {"precision.policy": name}
    has_plain_base = config.adapter is not None and config.model.quantize is None
    if name == "fp32" and support.is_gpu and has_plain_base and config.precision.frozen is None:
        # Any GPU can store bf16, which such models are published in. FSDP widens a block at a time.
        chosen["precision.frozen"] = "bf16"
    return chosen


def policy_fault(policy: DtypePolicy, args: ModelArgs | None, support: DtypeSupport) -> str | None:
    """Say why a policy cannot work, as the rest of a sentence about it, or give None if it can.

    Without `args`, only the device is considered.
    """
    if policy.float8 and not support.float8:
        return (
            f"needs an NVIDIA GPU with float8 (Ada, Hopper or newer), and the {support.device_name} has none"
        )
    if policy.compute == DTYPES["bf16"] and not support.bf16:
        return f"computes in bf16, which the {support.device_name} does not have"
    if args is None:
        return None
    if policy.compute == DTYPES["fp16"] and (family := overflowing_family(args)):
        return f"computes in fp16, which {family}'s activations overflow"
    if policy.float8 and args.n_experts:
        return "needs a model without experts"
    if policy.float8 and (unaligned := _widths_unfit_for_float8(args)):
        needed = f"layers whose widths divide by {float8.ALIGNMENT}"
        return f"needs {needed}, and this model has one of {min(unaligned)}"
    return None


def _widths_unfit_for_float8(args: ModelArgs) -> set[int]:
    """Find the input and output sizes, among the blocks' linear layers, that float8 matmuls cannot take."""
    widths = {
        width for layer in linears(bare_model(args)) for width in (layer.in_features, layer.out_features)
    }
    return {width for width in widths if width % float8.ALIGNMENT}


def refuse_unfit_policy(policy: DtypePolicy, args: ModelArgs | None, support: DtypeSupport) -> None:
    """Raise a ConfigError, which names the way on, if the device or the model rules the policy out."""
    fault = policy_fault(policy, args, support)
    if fault is None:
        return
    if policy.compute != POLICIES.get(policy.name, policy).compute:
        raise ConfigError(f"with this precision.compute the model {fault}. Leave it out")
    fix = '"bf16-mixed"' if support.bf16 else '"auto", which picks a policy that works here'
    raise ConfigError(f'precision.policy = "{policy.name}" {fault}. Use {fix}')
