"""Planted faults and known counts. test_commands.py runs this file on a simulated H100, as rank 0 of 8."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from simulated_gpu import cudnn, library
from simulated_gpu.traffic import listing_kernels

FLOAT8, MIB = torch.float8_e4m3fn, 2**20


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def scaled_mm(left, right):
    one = new(dtype=torch.float32)
    return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16)


def flash(offsets):
    return torch.ops.aten._flash_attention_forward(
        *[new(4, 2, 64)] * 3, offsets, offsets, 4, 4, 0.0, True, False
    )


def read_where_waiting_is_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        new(4).tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def read_in_a_capture():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        new(1).item()


FAULTS = {
    "Expected all tensors to be on the same device": lambda: new(4) + torch.ones(4),
    "Expected a 'cuda' device type for generator": lambda: new(4).uniform_(generator=torch.Generator()),
    "row-major and column-major": lambda: scaled_mm(new(32, 32, dtype=FLOAT8), new(32, 32, dtype=FLOAT8)),
    "divisible by 16": lambda: scaled_mm(new(32, 24, dtype=FLOAT8), new(32, 24, dtype=FLOAT8).T),
    "must have dtype int32": lambda: flash(new(2, dtype=torch.int64)),
    "multiple of 16 bytes": lambda: torch._grouped_mm(new(16, 12), new(2, 12, 16), new(2, dtype=torch.int32)),
    "out of memory": lambda: new(40 * 2**30),
    "invalid device ordinal": lambda: torch.cuda.set_device(1),
    "synchronizing CUDA operation": read_where_waiting_is_forbidden,
    "not permitted when stream is capturing": read_in_a_capture,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_raises_what_it_would_on_a_card(message):
    with pytest.raises(RuntimeError, match=message):
        FAULTS[message]()


def test_work_on_another_stream_during_a_capture_is_counted_as_a_fault():
    x, other, before = new(4), torch.cuda.Stream(), library.counts()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.neg_()
        assert library.counts().since(before).capture_faults == 0
        with torch.cuda.stream(other):
            x.neg_()
    assert library.counts().since(before).capture_faults == 1


def test_the_trace_and_the_counts_have_what_was_asked_for():
    left, right, before = new(300, 400), new(400, 500), library.counts()
    with library.tracing() as events:
        assert (left @ right).neg()[0, 0].item() == 0
    assert [event.split()[0] for event in events] == ["matmul", "kernel", "copy", "sync"]
    assert events[0] == "matmul 300 x 400 x 500"
    work = library.counts().since(before)
    assert (work.launches, work.matmuls, work.copies, work.syncs) == (2, 1, 1, 1)


def test_matmuls_that_are_not_cublas_count_too():
    rows, before = new(256, 256, dtype=FLOAT8), library.counts()
    scale = new(256, 1, dtype=torch.float32)
    torch._scaled_mm(rows, rows.T, scale, scale.T, out_dtype=torch.bfloat16)
    torch._grouped_mm(new(64, 64), new(4, 64, 64), new(4, dtype=torch.int32))
    flash(new(2, dtype=torch.int32))
    assert library.counts().since(before).matmuls == 2


def test_kernels_are_listed_with_the_bytes_that_they_touch():
    @torch.compile(fullgraph=True, dynamic=True)
    def double_the_first_quarter(x):
        return 2 * x[:, :, 0]

    double_the_first_quarter(new(8, 300, 4))
    x, weight, adapter = new(1000, 512), new(512, 256), new(512, 16)
    with listing_kernels() as kernels:
        double_the_first_quarter(new(64, 300, 4))
        x.T.add_(1)
        x @ weight
        x @ adapter
    assert [(kernel.kind, kernel.bytes, kernel.flops) for kernel in kernels] == [
        ("other", 2 * 64 * 300 * 2, 0),
        ("other", 2 * x.nbytes, 0),
        ("large matmul", 0, 2 * 1000 * 512 * 256),
        ("thin matmul", x.nbytes + adapter.nbytes + 1000 * 16 * 2, 2 * 1000 * 512 * 16),
    ]


def test_attention_that_torch_sends_to_cudnn_is_noted_by_its_shape():
    cudnn.calls_by_shape.clear()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        for tokens in 70, 71, 70:
            F.scaled_dot_product_attention(*[new(1, 4, tokens, 128)] * 3, is_causal=True)
    assert sorted(cudnn.calls_by_shape.values()) == [1, 2]


def test_experts_get_uneven_loads_that_add_up():
    chosen = new(16384, dtype=torch.int64)
    ends = torch.searchsorted(chosen, torch.arange(128, device="cuda"), right=True)
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    assert sum(sizes) == 16384 and 3 < max(sizes) / 128 < 5
    assert chosen.bincount(minlength=128).tolist() == sizes


def test_a_communicator_is_made_at_the_first_collective_and_cannot_use_the_allocators_cache():
    dist.init_process_group("nccl")
    assert dist.get_world_size() == 8 and library.communicators() == []
    x = new(4)
    free = torch.cuda.mem_get_info()[0]
    dist.all_reduce(x)
    dist.all_reduce(x)
    assert free - torch.cuda.mem_get_info()[0] == 512 * MIB
    assert library.communicators() == [(8, library.counts().matmuls, free)]

    new(torch.cuda.mem_get_info()[0] - 100 * MIB, dtype=torch.uint8)  # freed at once, into the cache
    with pytest.raises(dist.DistBackendError, match="unhandled cuda error"):
        dist.all_reduce(x, group=dist.new_group())
    torch.cuda.empty_cache()
    dist.destroy_process_group()
