"""The one place where a layer takes another form on a CPU than on an accelerator."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def by_platform(cpu: Callable[..., Any], default: Callable[..., Any], *arrays: Any, **how: Any) -> Any:
    """The choice is made when the program is lowered, so one trace serves every kind of device."""
    on_cpu, elsewhere = (functools.partial(form, **how) for form in (cpu, default))
    return jax.lax.platform_dependent(*arrays, cpu=on_cpu, default=elsewhere)
