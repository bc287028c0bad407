"""Python runs this at the start of each simulated process, because its folder is first on PYTHONPATH."""

import importlib.util
import sys
from pathlib import Path

# By its path, so that the simulation does not change where the process finds any other package.
_spec = importlib.util.spec_from_file_location("simulated_gpu", Path(__file__).parents[1] / "__init__.py")
assert _spec and _spec.loader
sys.modules["simulated_gpu"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["simulated_gpu"])

importlib.import_module("simulated_gpu.patches").apply_on_import()
