"""How XLA is asked to compile. Options go with each program, so no setting of the process changes."""

import functools
import logging
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax

logger = logging.getLogger(__name__)

# Level 3 unrolls a loop over 16 or 32 channels, and then vectorises across pixels, which is three times slower.
# Level 2 also compiles in two thirds of the time.
CPU_OPTIONS = {"xla_backend_optimization_level": 2}
# 8% faster on AVX-512. Only for our own networks: in jaxlib 0.10 it makes `arctan`, which CIoU needs, wrong.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
MOST_MAPS = 45_000


def compiler_options(*, wide_vectors: bool = False) -> dict[str, Any]:
    """Less those that the user has chosen."""
    if jax.default_backend() != "cpu" or jax.config.values["jax_disable_most_optimizations"]:
        return {}
    options = CPU_OPTIONS | (WIDE_VECTORS if wide_vectors else {})
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def run_compiled(program: Callable[..., Any], *arguments: Any, wide_vectors: bool = False) -> Any:
    """`jax.jit(program)(*arguments)`, outside any other transformation. Equal programs share their compilations."""
    return _caller(**compiler_options(wide_vectors=wide_vectors))(program, *arguments)


class Recompiled:
    """A pmapped function, with the options. It takes them only when it is compiled by hand, and only on one host."""

    def __init__(self, mapped: Any) -> None:
        self.mapped, self._options = mapped, compiler_options() if jax.process_count() == 1 else {}
        self._compiled: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if (signature := (structure, *map(jax.typeof, leaves))) not in self._compiled:
            if spare_memory_maps() and self._compiled:
                logger.info("Linux limits memory maps, so the steps compiled so far were freed, and may compile again.")
                self._compiled.clear()
            mapped = self.mapped
            self._compiled[signature] = mapped.lower(*arguments).compile(self._options) if self._options else mapped
        return self._compiled[signature](*arguments)


def spare_memory_maps() -> bool:
    """A CPU's compiled step holds thousands, and Linux ends a process at 65,530. Whether JAX's had to be freed."""
    maps = pathlib.Path("/proc/self/maps")
    if is_full := maps.exists() and maps.read_bytes().count(b"\n") > MOST_MAPS:
        jax.clear_caches()
    return is_full


@functools.cache
def _caller(**options: Any) -> Callable[..., Any]:
    return jax.jit(lambda program, *arguments: program(*arguments), static_argnums=0, compiler_options=options)
