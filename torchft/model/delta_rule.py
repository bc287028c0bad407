"""The gated delta rule in plain PyTorch: the recurrence at the heart of a DeltaNet layer.

Each head keeps a matrix S, [key_dim, value_dim], which maps keys to values. A token lets S decay, moves what
S holds for the token's key toward the token's value, and reads S with its query:

    S = exp(log_decay) * S
    error = v - k @ S
    S = S + beta * outer(k, error)
    output = q @ S

Keys are first scaled to length 1, and queries to length key_dim ** -0.5. All of it is computed in fp32.

`delta_step` does just that, for decoding. Everything else takes a chunk of tokens at a time, as matmuls. With
a row for each of the chunk's tokens in Q, K and V, and with the state S from before the chunk:

    kept[i]       = the product of the decays of the tokens 0 to i
    weights[i, j] = beta[j] * the product of the decays of the tokens j + 1 to i, or 0 where j > i

    errors        = V - kept * (K @ S) - (K @ K.T * weights, below the diagonal) @ errors
    outputs       = kept * (Q @ S) + (Q @ K.T * weights) @ errors
    the next S    = kept[-1] * S + (weights[-1] * K.T) @ errors

The first of these is a triangular system. Chunks are not padded, and never span a fork of the prefix tree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchft.model.batch import Paths

# Half of this is a little faster on a CPU, but has twice the states to keep and, on a GPU, the launches.
CHUNK_TOKENS = 128
_LENGTH_EPS = 1e-6  # is added to the squared length of a query or a key


class Operands(NamedTuple):
    """What the delta rule reads of each token, or the gradients of that.

    A head of queries and keys serves value_heads / key_heads consecutive heads of values.
    """

    q: Tensor  # [tokens, key_heads, key_dim]
    k: Tensor  # [tokens, key_heads, key_dim]
    v: Tensor  # [tokens, value_heads, value_dim]
    log_decay: Tensor  # [tokens, value_heads], in fp32 and at most 0
    beta: Tensor  # [tokens, value_heads], from 0 to 1

    def rows(self, tokens: slice) -> "Operands":
        return Operands(*(operand[tokens] for operand in self))


class DeltaRuleKernel(Protocol):
    """An implementation of the delta rule over a prefix tree. `plain_delta_rule` is the reference."""

    def __call__(self, operands: Operands, paths: Paths) -> Tensor: ...


def plain_delta_rule(operands: Operands, paths: Paths) -> Tensor:
    """Run the delta rule along each path of a prefix tree. The result has the shape and dtype of the values.

    A sequence starts from a state of zeros, and a branch from the state in which its parent ended. Backward
    needs one state for each chunk and one error for each token, so its memory is linear in the tokens.
    """
    return _OverTree.apply(_cut_into_chunks(paths), *operands)


def continue_sequence(operands: Operands, state: Tensor) -> tuple[Tensor, Tensor]:
    """Run the delta rule over the next tokens of one sequence, and return their outputs and the next state.

    A state is [value_heads, key_dim, value_dim] in fp32. This is for generation, and has no backward.
    """
    outputs = torch.empty_like(operands.v)
    for start in range(0, len(outputs), CHUNK_TOKENS):
        tokens = slice(start, start + CHUNK_TOKENS)
        chunk = _Chunk(operands.rows(tokens), state)
        errors = chunk.errors()
        outputs[tokens] = chunk.outputs(errors).transpose(0, 1)
        state = chunk.next_state(errors)
    return outputs, state


def delta_step(operands: Operands, states: Tensor) -> tuple[Tensor, Tensor]:
    """Run the delta rule on one token of each of several sequences, and return the outputs and next states.

    The operands have a row for each sequence, and `states` is [sequences, value_heads, key_dim, value_dim].
    """
    heads = operands.v.shape[1]
    q, k = (_repeat_heads(x * _inverse_length(x), heads, dim=1)[:, :, None] for x in (operands.q, operands.k))
    states = states * operands.log_decay.exp()[..., None, None]
    errors = operands.v[:, :, None] - k @ states  # [sequences, heads, 1, value_dim]
    states.addcmul_(k.mT, operands.beta[..., None, None] * errors)
    outputs = (q @ states)[:, :, 0] * q.shape[-1] ** -0.5
    return outputs.to(operands.v.dtype), states


class _Link(NamedTuple):
    """A chunk's place in a prefix tree."""

    nodes: slice
    parent: int | None  # the index of the chunk that this one continues, or None at a sequence's start


def _cut_into_chunks(paths: Paths) -> list[_Link]:
    """Cut each segment of a prefix tree into chunks. A chunk comes after the one that it continues."""
    links: list[_Link] = []
    last_chunks: list[int] = []  # of each segment
    for segment, parent_segment in zip(paths.segments, paths.parents, strict=True):
        parent = None if parent_segment is None else last_chunks[parent_segment]
        for start in range(segment.start, segment.stop, CHUNK_TOKENS):
            links.append(_Link(slice(start, min(start + CHUNK_TOKENS, segment.stop)), parent))
            parent = len(links) - 1
        last_chunks.append(len(links) - 1)
    return links


class _OverTree(torch.autograd.Function):
    """The autograd node of `plain_delta_rule`. Autograd's own backward would keep several times as much."""

    @staticmethod
    def forward(ctx: Any, links: Sequence[_Link], *tensors: Tensor) -> Tensor:
        """Compute the chunks in order, each from the state that its parent left."""
        operands = Operands(*tensors)
        has_backward = any(ctx.needs_input_grad)
        last_child = {link.parent: index for index, link in enumerate(links)}
        outputs = operands.v.new_empty(operands.v.shape)
        states: dict[int | None, Tensor | None] = {None: None}  # after each chunk that another will continue
        saved: list[Tensor | None] = []  # each chunk's state before it, and its errors
        for index, (nodes, parent) in enumerate(links):
            state = states.pop(parent) if last_child[parent] == index else states[parent]
            chunk = _Chunk(operands.rows(nodes), state)
            errors = chunk.errors()
            outputs[nodes] = chunk.outputs(errors).transpose(0, 1)
            if index in last_child:
                states[index] = chunk.next_state(errors)
            if has_backward:
                saved += [state, errors]
        ctx.links = links
        ctx.save_for_backward(*operands, *saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Go through the chunks in reverse. A state's gradient is the sum over the chunks that read it."""
        q, k, v, log_decay, beta, *saved = ctx.saved_tensors
        operands = Operands(q, k, v, log_decay, beta)
        grads = Operands(*(operand.new_empty(operand.shape) for operand in operands))
        grad_states: dict[int, Tensor] = {}  # of the state after each chunk
        for index, (nodes, parent) in reversed(list(enumerate(ctx.links))):
            state, errors = saved[2 * index : 2 * index + 2]
            chunk = _Chunk(operands.rows(nodes), state)
            of_chunk, grad_state = chunk.backward(errors, grad_outputs[nodes], grad_states.pop(index, None))
            for whole, part in zip(grads, of_chunk, strict=True):
                whole[nodes] = part
            if grad_state is not None:
                grad_states[parent] = (
                    grad_state.add_(grad_states[parent]) if parent in grad_states else grad_state
                )
        return None, *grads


class _Chunk:
    """The formulas at the top of this file, for one chunk. Its tensors are in fp32, with the heads first.

    `state` is S, [heads, key_dim, value_dim]. None stands for zeros, whose matmuls are left out.
    """

    def __init__(self, operands: Operands, state: Tensor | None):
        heads = operands.v.shape[1]
        self.state = state
        self.v = operands.v.transpose(0, 1)  # [heads, tokens, value_dim]
        self.query_length = operands.q.shape[2] ** -0.5
        q, k = (x.transpose(0, 1).float() for x in (operands.q, operands.k))  # [key_heads, tokens, key_dim]
        self.q_scale = _inverse_length(q) * self.query_length
        self.k_scale = _inverse_length(k)
        self.q = _repeat_heads(q * self.q_scale, heads, dim=0)  # [heads, tokens, key_dim]
        self.k = _repeat_heads(k * self.k_scale, heads, dim=0)

        # The sums reach the thousands. In fp32, a difference of two would lose its last digits.
        totals = operands.log_decay.T.cumsum(1, dtype=torch.float64)  # [heads, tokens]
        self.kept = totals.exp().float()[..., None]  # [heads, tokens, 1]
        spans = (totals[:, :, None] - totals[:, None, :]).float()  # [heads, tokens, tokens]
        self.decays = spans.clamp_(max=0).exp_().tril_()
        self.weights = self.decays * operands.beta.T[:, None, :]
        self.qk = self.q @ self.k.mT  # [heads, tokens, tokens]
        self.kk = self.k @ self.k.mT
        # The inverse of the errors' system, whose diagonal is ones. Solving from the right is faster.
        identity = torch.eye(len(operands.v), dtype=torch.float32, device=q.device)
        self.inverse = torch.linalg.solve_triangular(
            self.kk * self.weights, identity, upper=False, left=False, unitriangular=True
        )

    def errors(self) -> Tensor:
        """Compute how far each value is from what the state held for its key, [heads, tokens, dim]."""
        if self.state is None:
            return self.inverse @ self.v.float()
        return self.inverse @ (self.k @ self.state).mul_(-self.kept).add_(self.v)

    def outputs(self, errors: Tensor) -> Tensor:
        """Compute what each token reads, [heads, tokens, value_dim]."""
        outputs = (self.qk * self.weights) @ errors
        return outputs if self.state is None else outputs.addcmul_(self.kept, self.q @ self.state)

    def next_state(self, errors: Tensor) -> Tensor:
        """Compute the state after the chunk's last token."""
        state = (self.k * self._last_weights).mT @ errors
        return state if self.state is None else state.addcmul_(self.kept[:, -1:], self.state)

    def backward(
        self, errors: Tensor, grad_outputs: Tensor, grad_next: Tensor | None
    ) -> tuple[Operands, Tensor | None]:
        """Compute the gradients of the chunk's operands, and of its state if it has one.

        `grad_outputs` is [tokens, heads, value_dim]. `grad_next` is that of the next state, if that was used.
        """
        grad_outputs = grad_outputs.transpose(0, 1).float()
        grad_errors = (self.qk * self.weights).mT @ grad_outputs
        if grad_next is not None:
            grad_errors.addcmul_(self._last_weights, self.k @ grad_next)
        grad_v = self.inverse.mT @ grad_errors

        # Through what the chunk's tokens read of each other.
        grad_reads = grad_outputs @ errors.mT  # of qk * weights
        grad_system = (grad_v @ errors.mT).tril_(-1).neg_()  # of kk * weights
        grad_weights = (grad_reads * self.qk).addcmul_(grad_system, self.kk)
        grad_qk = grad_reads.mul_(self.weights)
        grad_kk = grad_system.mul_(self.weights)
        grad_q = grad_qk @ self.k
        grad_k = (grad_qk.mT @ self.q).baddbmm_(grad_kk + grad_kk.mT, self.k)

        # Through what they write into the next state.
        if grad_next is not None:
            grad_written = errors @ grad_next.mT  # of k * the last weights
            grad_k.addcmul_(self._last_weights, grad_written)
            grad_weights[:, -1] += _dot(grad_written, self.k)
        through_weights = (grad_weights * self.weights).tril_(-1)
        grad_totals = through_weights.sum(2) - through_weights.sum(1)  # [heads, tokens]
        grad_beta = grad_weights.mul_(self.decays).sum(1)

        # Through what they read of the state, and what the next state keeps of it.
        grad_state = None
        if self.state is not None:
            grad_q_read = grad_outputs * self.kept  # of q @ state
            grad_k_read = grad_v * -self.kept  # of k @ state
            grad_state = (self.q.mT @ grad_q_read).baddbmm_(self.k.mT, grad_k_read)
            to_q = grad_q_read @ self.state.mT
            to_k = grad_k_read @ self.state.mT
            grad_q += to_q
            grad_k += to_k
            grad_totals += _dot(to_q, self.q) + _dot(to_k, self.k)
            if grad_next is not None:
                grad_state.addcmul_(self.kept[:, -1:], grad_next)
                grad_totals[:, -1] += self.kept[:, -1, 0] * _dot(grad_next, self.state).sum(1)

        grad_q = _before_scaling(grad_q, self.q, self.q_scale, self.query_length)
        grad_k = _before_scaling(grad_k, self.k, self.k_scale, 1.0)
        grad_log_decay = grad_totals.flip(1).cumsum(1).flip(1)  # a token's is in its own and later totals
        grads = (grad_q, grad_k, grad_v, grad_log_decay, grad_beta)
        return Operands(*(grad.transpose(0, 1) for grad in grads)), grad_state

    @property
    def _last_weights(self) -> Tensor:
        """How much of each token's error is in the next state, [heads, tokens, 1]."""
        return self.weights[:, -1, :, None]


def _inverse_length(x: Tensor) -> Tensor:
    """Compute the fp32 factors, [..., 1], that scale each vector of `x`, [..., dim], to length 1."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (length.square() + _LENGTH_EPS).rsqrt()


def _before_scaling(grad: Tensor, scaled: Tensor, scale: Tensor, length: float) -> Tensor:
    """Carry a gradient back through the scaling of queries or keys to `length`, and through their repetition.

    `grad` and `scaled` are [heads, tokens, key_dim], and `scale` and the result have only the key heads.
    """
    repeats = len(grad) // len(scale)
    if repeats > 1:
        grad = grad.unflatten(0, (-1, repeats)).sum(1)
        scaled = scaled[::repeats]
    radial = _dot(grad, scaled)[..., None]  # the part of the gradient that would only change the length
    return grad.addcmul_(scaled, radial, value=-(length**-2)).mul_(scale)


def _repeat_heads(x: Tensor, heads: int, dim: int) -> Tensor:
    """Repeat each key head of `x`, along `dim`, for each of the `heads` value heads that it serves."""
    return x if x.shape[dim] == heads else x.repeat_interleave(heads // x.shape[dim], dim)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)
