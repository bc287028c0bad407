import pytest

from torchft.distributed.device import find_gpu, host_bytes


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA GH200 480GB", 989),
        ("Tesla T4", 65),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", None),
        ("NVIDIA A10G", 70),
        ("rtx4090", 165),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA RTX A1000 Laptop GPU", None),
    ],
)
def test_a_card_is_known_by_whole_words(name, tflops):
    assert getattr(find_gpu(name), "tflops", None) == tflops


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/memory.max": 4096}),
        ("0::/slurm/job_7", {"slurm/job_7/memory.max": 8192, "memory.max": 4096}),
        ("5:cpu:/other\n4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": 4096}),
        ("4:memory:/docker/seen-from-outside", {"memory/memory.limit_in_bytes": 4096}),
    ],
)
def test_the_tightest_cgroup_limit_counts(tmp_path, listing, limits):
    assert host_bytes(tmp_path) > 2**20
    files = {"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host_bytes(tmp_path) == 4096
