import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")

SHARED = Path(os.environ.get("YOLO_JAX_SHARED", Path(__file__).parents[2] / "shared")).resolve()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.shared)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data. A test that asks for it gets the `shared` marker."""
    if not (SHARED / "oracles").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no reference data at {SHARED}; set YOLO_JAX_SHARED")
    return SHARED
