"""Read a PyTorch checkpoint without PyTorch, and without running anything that it names."""

import io
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from typing import Any

import jax.numpy as jnp
import numpy as np

STORAGE_TYPES = {
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class Record:
    """Stands in for every class and function that the pickle names. It only remembers what it is given."""

    kind = ""  # the name that it stands in for
    state: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Subclasses of dict and list are filled item by item. No weights are kept in those."""

    def extend(self, items: Any) -> None:
        pass


def read_torch_pickle(content: bytes) -> Any:
    """Tensors become NumPy arrays, and all other objects but Python's plain containers become Records."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return _Unpickler(archive).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.folder = archive, archive.namelist()[0].split("/")[0]
        _check_claimed_sizes(pickled := archive.read(f"{self.folder}/data.pkl"))
        super().__init__(io.BytesIO(pickled))

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return _tensor
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        return type(name, (Record,), {"kind": name})

    def persistent_load(self, reference: tuple[Any, ...]) -> np.ndarray:
        _, storage_type, key, *_ = reference
        return np.frombuffer(self.archive.read(f"{self.folder}/data/{key}"), STORAGE_TYPES[storage_type.kind])


def _check_claimed_sizes(pickled: bytes) -> None:
    """The unpickler allocates whatever a length or a memo's index claims. `genops` refuses a length past the end."""
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and argument > len(pickled):  # type: ignore[operator]
            raise ValueError(f"its pickle of {len(pickled):,} bytes claims a size of {argument:,}")


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> np.ndarray:
    # Unlike as_strided, this constructor refuses a view that reaches outside the storage.
    size = storage.itemsize
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), offset * size, tuple(step * size for step in strides)
    )
