"""Gated DeltaNet, the recurrent mixer that three of Qwen3.5's layers in four have in place of attention.

    q, k, v = silu(convolution(in_proj_qkv(x)))
    read    = the delta rule (delta_rule.py), with a decay from in_proj_a(x) and a rate from in_proj_b(x)
    update  = out_proj(norm(read) * silu(in_proj_z(x)))

All that a token knows of earlier ones is a matrix for each head and the convolution's last few inputs. A
branch of the prefix tree starts from its parent's, so shared prefixes are exact here too.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchft.model.args import ModelArgs
from torchft.model.batch import Paths
from torchft.model.convolution import CausalConvolution
from torchft.model.delta_rule import CHUNK_TOKENS, Operands, continue_sequence, delta_step
from torchft.model.kv_cache import KVCache
from torchft.model.linear import Linear
from torchft.model.mixer import Context, Cost, Mixer
from torchft.model.state import LayerState, RecurrentState

_FP32 = torch.float32.itemsize
_DECAY_RATES = (0.01, 16)  # the range from which transformers draws exp(A_log)


class HeadGate(Linear):
    """A layer that gives one number for each head, which steers the recurrence.

    It is never quantized or run in float8: it is tiny, and an error in a decay grows with every token.
    """

    compressible = False


class GatedDeltaNet(Mixer):
    """The gated DeltaNet layer, with Hugging Face's parameter names."""

    module_name = "linear_attn"

    def __init__(self, args: ModelArgs, layer: int):
        super().__init__(args, layer)
        heads = args.delta_value_heads
        self.key_width = args.delta_key_heads * args.delta_key_dim
        self.value_width = heads * args.delta_value_dim
        self.channels = 2 * self.key_width + self.value_width
        self.state_shape = (heads, args.delta_key_dim, args.delta_value_dim)
        self.in_proj_qkv = Linear(args.dim, self.channels)
        self.in_proj_z = Linear(args.dim, self.value_width)
        self.in_proj_b = HeadGate(args.dim, heads)
        self.in_proj_a = HeadGate(args.dim, heads)
        self.conv1d = CausalConvolution(self.channels, args.delta_conv_taps)
        self.dt_bias = nn.Parameter(torch.ones(heads))
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(*_DECAY_RATES).log())
        self.norm = nn.RMSNorm(args.delta_value_dim, args.norm_eps)  # plain, unlike the model's other norms
        self.out_proj = Linear(self.value_width, args.dim)

    def project(self, x: Tensor, context: Context) -> list[Tensor]:
        """Apply the four input layers. All else is in `mix`, since the convolution comes next."""
        return [layer(x) for layer in self.input_layers()]

    def mix(self, projected: Sequence[Tensor], context: Context) -> Tensor:
        """Convolve, run the delta rule, and gate what each head read: [nodes, value_heads, value_dim]."""
        qkv, z, b, a = projected
        if context.state is not None:
            read = context.state(qkv, b, a)
        else:
            read = context.delta_rule(self._operands(self.conv1d(qkv, context.paths), b, a), context.paths)
        return self.norm(read) * F.silu(z).view_as(read)

    def output(self, mixed: Tensor) -> Tensor:
        return self.out_proj(mixed.flatten(1))  # [nodes, value_heads * value_dim] -> [nodes, dim]

    def input_layers(self) -> list[Linear]:
        return [self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a]

    def flops(self, paths: Paths) -> int:
        """Count a token's three products with each head's state: two reads and a write."""
        heads, key_dim, value_dim = self.state_shape
        return 3 * 2 * sum(paths.own_lengths) * heads * key_dim * value_dim

    def cost(self, itemsize: int, ranks: int = 1) -> Cost:
        """State the layer's memory for one token, as the plain delta rule needs it."""
        heads, key_dim, _ = self.state_shape
        channels = self.channels * itemsize
        values = self.value_width * itemsize
        convolution = 2 * channels if self.conv1d.weight.requires_grad else channels  # its input, its output
        errors_and_states = self.value_width * _FP32 * (CHUNK_TOKENS + key_dim) // CHUNK_TOKENS
        gating = 2 * values  # the two factors of the last product
        return Cost(
            # Of the projection's q, k and v, it is their activated form that is kept.
            operands=channels + values + 2 * heads * itemsize,
            output=values,
            saved=convolution + errors_and_states + gating,
            temporaries=channels,
            normed_width=self.value_width,
        )

    @classmethod
    def initial_value(cls, name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor | None:
        """Draw the decay's parameters and the norm's weight as transformers does."""
        if name == "A_log":
            return torch.empty(tuple(shape)).uniform_(*_DECAY_RATES, generator=generator).log()
        return torch.ones(tuple(shape)) if name in ("dt_bias", "norm.weight") else None

    def new_state(self, kv_cache: type[KVCache], earlier: Sequence[LayerState]) -> LayerState:
        heads, _, value_dim = self.state_shape
        history_shape = (self.conv1d.reach, self.channels)
        return RecurrentState(self._advance, [self.state_shape, history_shape], (heads, value_dim))

    def _operands(self, convolved: Tensor, b: Tensor, a: Tensor) -> Operands:
        """Make the delta rule's operands from the convolution's output and the two gates', [tokens, ...]."""
        heads, key_dim, value_dim = self.state_shape
        q, k, v = F.silu(convolved).split([self.key_width, self.key_width, self.value_width], 1)
        return Operands(
            q=q.unflatten(1, (-1, key_dim)),
            k=k.unflatten(1, (-1, key_dim)),
            v=v.unflatten(1, (heads, value_dim)),
            log_decay=-self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias),
            beta=b.sigmoid(),
        )

    def _advance(
        self, parts: Sequence[Tensor], qkv: Tensor, b: Tensor, a: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Carry some sequences' states over their next tokens, as `RecurrentState` asks in generation.

        The operands are [sequences, tokens, ...], with one token of each sequence or else one sequence.
        """
        states, history = parts
        sequences, tokens, _ = qkv.shape
        inputs = torch.cat([history.to(qkv.dtype), qkv], 1)  # [sequences, reach + tokens, channels]
        convolved = self.conv1d.after_history(inputs.transpose(0, 1)).transpose(0, 1)
        operands = self._operands(*(x.flatten(0, 1) for x in (convolved, b, a)))
        if tokens == 1:
            read, states = delta_step(operands, states)
        else:
            read, state = continue_sequence(operands, states.squeeze(0))
            states = state[None]
        return read.unflatten(0, (sequences, tokens)), [states, inputs[:, tokens:]]
