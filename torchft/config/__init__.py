"""This package has the config's schema, and reads TOML files and overrides. Nothing here imports torch."""

from torchft.config.config import Config
from torchft.config.objectives import DistillConfig, GRPOConfig, KTOConfig
from torchft.config.sections import (
    AdapterConfig,
    CheckpointConfig,
    DataConfig,
    EvalConfig,
    LogConfig,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    PrecisionConfig,
    ProfileConfig,
    RunConfig,
    ScheduleConfig,
    TrainConfig,
)

__all__ = [
    "AdapterConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DistillConfig",
    "EvalConfig",
    "GRPOConfig",
    "KTOConfig",
    "LogConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "PrecisionConfig",
    "ProfileConfig",
    "RunConfig",
    "ScheduleConfig",
    "TrainConfig",
]
