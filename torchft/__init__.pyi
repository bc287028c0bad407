# The public names. Type checkers read this file, and so does __init__.py, for `__all__`.

from .checkpoint.manager import CheckpointManager as CheckpointManager
from .checkpoint.states import ModelState as ModelState
from .checkpoint.states import OptimizerState as OptimizerState
from .checkpoint.store import Checkpoint as Checkpoint
from .config import Config as Config
from .engine.objective import Objective as Objective
from .errors import CheckpointError as CheckpointError
from .errors import ConfigError as ConfigError
from .errors import DataError as DataError
from .errors import ModelError as ModelError
from .errors import StorageError as StorageError
from .errors import TorchftError as TorchftError
from .errors import TrainingError as TrainingError
from .errors import UserError as UserError
from .metrics.logger import EvalMetrics as EvalMetrics
from .metrics.logger import StepMetrics as StepMetrics
from .model.batch import MicroBatch as MicroBatch
from .model.head import Head as Head
from .model.transformer import Llama as Llama
from .precision import DtypePolicy as DtypePolicy
from .pretrained.export import export as export
from .pretrained.generate import generate as generate
from .pretrained.saved_model import load_model as load_model
from .train.callbacks import Callback as Callback
from .train.callbacks import EarlyStopping as EarlyStopping
from .train.trainer import Trainer as Trainer

__version__: str
