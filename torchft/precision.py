"""The dtype policy table: the only place where a dtype is chosen."""

from dataclasses import dataclass, replace

import torch

from torchft.config import PrecisionConfig
from torchft.errors import ConfigError

_FP32 = torch.float32
_BF16 = torch.bfloat16
_FP16 = torch.float16
DTYPES = {"fp32": _FP32, "bf16": _BF16, "fp16": _FP16}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype's name as the config spells it, such as "bf16". Any other dtype has torch's name."""
    return _NAMES.get(dtype, str(dtype).removeprefix("torch."))


def narrows(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the cast can change a value. bf16 and fp16 each hold values that the other cannot."""
    return target not in (source, _FP32)


@dataclass(frozen=True)
class DtypeSupport:
    """The narrow dtypes that a device can compute in. A CPU emulates them all."""

    device_name: str
    is_gpu: bool
    bf16: bool
    float8: bool

    @staticmethod
    def of(device: torch.device | str) -> "DtypeSupport":
        """What a device of this machine supports."""
        if torch.device(device).type != "cuda":
            return DtypeSupport("CPU", is_gpu=False, bf16=True, float8=True)
        name = torch.cuda.get_device_name(device)
        if torch.version.hip:
            # An MI250 reports capability 9.0, as an H100 does, and an MI300's float8 is another format.
            bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return DtypeSupport(f"{name} under ROCm", is_gpu=True, bf16=bf16, float8=False)
        return DtypeSupport.of_nvidia(name, torch.cuda.get_device_capability(device))

    @staticmethod
    def of_nvidia(name: str, capability: tuple[int, int]) -> "DtypeSupport":
        """What an NVIDIA GPU of this compute capability supports. It need not be in this machine."""
        return DtypeSupport(name, is_gpu=True, bf16=capability >= (8, 0), float8=capability >= (8, 9))

    @property
    def default_policy(self) -> str:
        """The name of the policy that "auto" stands for, unless the model rules it out."""
        if not self.is_gpu:
            return "fp32"
        return "bf16-mixed" if self.bf16 else "fp16-mixed"


@dataclass(frozen=True)
class DtypePolicy:
    """A `DtypePolicy` holds a run's dtypes. RoPE angles, norm statistics and the loss are always fp32."""

    name: str
    frozen: torch.dtype  # in which the weights that do not train are kept
    trainable: torch.dtype  # in which those that train are kept
    compute: torch.dtype  # of the forward and backward passes
    reduce: torch.dtype  # in which gradients are summed over the ranks
    optimizer: torch.dtype  # of the optimizer's state
    loss_scaling: bool
    float8: bool = False  # the blocks' forward and input-gradient matmuls

    def __post_init__(self) -> None:
        """Refuse a combination of dtypes that cannot train."""
        for impossible, reason in [
            (self.trainable == _FP16, "updates underflow fp16 weights: set precision.trainable to fp32"),
            (self.optimizer == _FP16, "Adam's moments underflow fp16: set precision.optimizer to fp32"),
            (
                self.compute == _FP16 and not self.loss_scaling,
                "fp16 gradients underflow unless the loss is scaled: leave precision.loss_scaling on",
            ),
            (
                self.reduce == _FP16 and not self.loss_scaling,
                "precision.reduce = fp16 needs loss scaling: use bf16 or fp32",
            ),
            (
                self.loss_scaling and self.trainable != _FP32,
                "loss scaling needs precision.trainable = fp32",
            ),
            (self.float8 and self.compute != _BF16, "float8 matmuls need precision.compute = bf16"),
        ]:
            if impossible:
                raise ConfigError(f"impossible precision ({self}): {reason}")

    @staticmethod
    def named(name: str, device: torch.device | str = "cpu") -> "DtypePolicy":
        """The policy with this name. "auto" picks the one that suits `device`."""
        if name == "auto":
            return POLICIES[DtypeSupport.of(device).default_policy]
        if name not in POLICIES:
            raise ConfigError(f"unknown dtype policy {name!r}: choose auto, {', '.join(POLICIES)}")
        return POLICIES[name]

    def storage(self, trainable: bool) -> torch.dtype:
        """The dtype in which a weight is kept."""
        return self.trainable if trainable else self.frozen

    def __str__(self) -> str:
        dtypes = ", ".join(f"{field} {dtype_name(getattr(self, field))}" for field in _DTYPE_FIELDS)
        if self.float8:
            dtypes += ", float8 matmuls"
        return f"{self.name}: {dtypes}, {'with' if self.loss_scaling else 'no'} loss scaling"


_DTYPE_FIELDS = ("frozen", "trainable", "compute", "reduce", "optimizer")

POLICIES = {
    row.name: row
    for row in [
        #           name          frozen trainable compute reduce optimizer loss scaling, float8
        DtypePolicy("fp32",       _FP32, _FP32,    _FP32,  _FP32, _FP32,    False),
        DtypePolicy("bf16-mixed", _BF16, _FP32,    _BF16,  _FP32, _FP32,    False),
        DtypePolicy("bf16-pure",  _BF16, _BF16,    _BF16,  _FP32, _BF16,    False),
        DtypePolicy("fp16-mixed", _FP16, _FP32,    _FP16,  _FP32, _FP32,    True),
        DtypePolicy("fp8-mixed",  _BF16, _FP32,    _BF16,  _FP32, _FP32,    False, True),
    ]
}  # fmt: skip


def resolve_policy(config: PrecisionConfig, device: torch.device | str) -> DtypePolicy:
    """The configured policy, with the dtypes that the config overrides."""
    row = DtypePolicy.named(config.policy, device)
    dtypes = {field: DTYPES[getattr(config, field)] for field in _DTYPE_FIELDS if getattr(config, field)}
    scaling = config.loss_scaling
    if scaling is None:
        scaling = dtypes.get("compute", row.compute) == _FP16
    return replace(row, **dtypes, loss_scaling=scaling)  # type: ignore[arg-type]
