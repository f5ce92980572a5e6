"""The command, or with `-c` some Python, in a process of its own that reaches nothing but loopback."""

import functools
import os
import sys
import types

from jaxlib import _jax

# Neither has a switch: Gloo would listen on the machine's own address, and Orbax would ask Google about a bucket.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
if any("gs://" in argument for argument in sys.argv):
    assert os.environ["STORAGE_EMULATOR_HOST"].startswith("http://127.0.0.1:")
    from orbax.checkpoint._src.path import gcs_utils

    assert callable(gcs_utils._get_storage_control_client)
    gcs_utils._get_storage_control_client = lambda: None

if os.environ.get("NUMBERED_AS_A_POD"):  # where `jax.process_index` need not be `jax.distributed`'s number
    import jax
    from orbax.checkpoint._src.multihost import multihost

    multihost.jax = types.SimpleNamespace(**vars(jax) | {"process_index": lambda: 1 - jax.process_index()})

if sys.argv[1] == "-c":
    exec(sys.argv[2])
else:
    from yolo_jax.cli import start

    start()
