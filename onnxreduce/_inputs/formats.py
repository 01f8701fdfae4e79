"""One file of input values, in any format that we read. Nothing is ever unpickled."""

import base64
import io
import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from onnxreduce._core.errors import InputError
from onnxreduce._graph.load import LFS_POINTER
from onnxreduce._inputs.given import Given, by_unique_name, require_size

RAW_SUFFIXES = (".bin", ".raw", ".dat")
_NPY, _ZIP = b"\x93NUMPY", b"PK"
_MOST_JSON_BYTES = 2 << 30
_PICKLED = "it holds pickled objects, which could run code. Save plain arrays with numpy.savez"


def read_samples(path: Path) -> list[Given]:
    with readable(path):
        head, suffix = _head(path), path.suffix.lower()
        if suffix in (*RAW_SUFFIXES, ".pb") or head.startswith(_NPY):
            name, value = read_tensor(path)
            return [Given(str(path), {name: value} if name else [value])]
        if head.startswith(_ZIP):
            return [Given(str(path), _npz(path))]
        if head.startswith(b"\x80"):
            raise ValueError(_PICKLED)
        if suffix == ".json" or head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")[:1] in (b"{", b"["):
            return _json(path)
        raise ValueError(
            "it is damaged, or none of .npz, .npy, .json and .pb. Give raw values as NAME:FILE"
        )


def read_tensor(path: Path) -> tuple[str, Any]:
    """A file of one tensor: its own name, if it has one, and its value."""
    with readable(path):
        head, suffix = _head(path), path.suffix.lower()
        if suffix == ".npy" or head.startswith(_NPY):
            with path.open("rb") as file:
                return "", _npy(file, path.stat().st_size)
        if suffix in (".npz", ".json"):
            raise ValueError("it names its own tensors, so give it with no NAME: before it")
        if suffix != ".pb":
            return "", path.read_bytes()
        tensor = TensorProto.FromString(path.read_bytes())
        if not tensor.data_type or tensor.data_location == TensorProto.EXTERNAL:
            raise ValueError("it is not a TensorProto that holds its own values")
        return tensor.name, numpy_helper.to_array(tensor)


@contextmanager
def readable(path: Path) -> Iterator[None]:
    about = f"The inputs in {path} cannot be read"
    try:
        yield
    except OSError as error:
        raise InputError(f"{about}: {error.strerror or error}.") from error
    except RecursionError:
        raise InputError(f"{about}: they nest too deeply.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{about}: it is not valid JSON. {error}.") from error
    except UnicodeError as error:
        raise InputError(f"{about}: its text is not UTF-8. Save it as UTF-8.") from error
    except (zipfile.BadZipFile, EOFError, DecodeError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{about}: it is truncated or damaged ({error}). Save it again."
        ) from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{about}: {str(error).rstrip('.')}.") from error


def _head(path: Path) -> bytes:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    require_size(str(path), path.stat().st_size)
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(LFS_POINTER):
        raise ValueError("it is a Git LFS pointer, not the values themselves. Run git lfs pull")
    if not head and path.suffix.lower() not in RAW_SUFFIXES:
        raise ValueError("it is empty")
    return head


def _npy(file: IO[bytes], size: int) -> np.ndarray:
    """The header is weighed first, as NumPy would allocate whatever it claims."""
    npy = np.lib.format
    is_first = npy.read_magic(file) == (1, 0)
    try:
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except Exception as error:  # NumPy lets its tokenizer's own errors through.
        raise EOFError(f"an array's header is unreadable: {error}") from error
    if dtype.hasobject:
        raise ValueError(_PICKLED)
    if math.prod(shape) * dtype.itemsize > size - file.tell():
        raise EOFError(f"too few bytes for {dtype} {list(shape)}")
    file.seek(0)
    return np.asarray(npy.read_array(file, allow_pickle=False))


def _npz(path: Path) -> dict[str, Any]:
    pairs = []
    with zipfile.ZipFile(path) as archive:
        files = (each for each in archive.infolist() if not each.is_dir())
        members = [each for each in files if not each.filename.startswith("__MACOSX/")]
        require_size(f"Unpacking {path}", sum(each.file_size for each in members))
        for member in members:
            if member.filename.endswith(".pkl"):
                raise ValueError(_PICKLED)
            if not member.filename.endswith(".npy"):
                raise ValueError(f"it holds {member.filename!r}, which is no .npy array")
            try:
                with archive.open(member) as file:
                    pairs.append((member.filename[:-4], _npy(file, member.file_size)))
            except (ValueError, MemoryError):
                raise
            except Exception as error:  # Each decompressor has an error of its own.
                raise zipfile.BadZipFile(error) from error
    return by_unique_name(pairs)


def _json(path: Path) -> list[Given]:
    require_size(str(path), os.path.getsize(path), _MOST_JSON_BYTES)
    data = json.loads(path.read_bytes(), object_pairs_hook=by_unique_name, parse_float=_finite)
    if isinstance(data, dict) and data.get("polygraphy_class") == "RunResults":
        return _results(data["lst"], path)
    if isinstance(data, dict) and "polygraphy_class" not in data:
        data = [data]
    if not (isinstance(data, list) and all(isinstance(each, dict) for each in data)):
        return [Given(str(path), [_json_value(data)])]
    origins = [f"sample {n + 1} of {path}" for n in range(len(data))] if data[1:] else [str(path)]
    return [Given(origin, _json_values(e)) for origin, e in zip(origins, data, strict=False)]


def _results(runs: list[Any], path: Path) -> list[Given]:
    """Of Polygraphy's runners, the first that is not TensorRT's, unless there is no other."""
    try:
        _, samples = min(runs, key=lambda run: run[0].startswith("trt-"))
        saved = [each["outputs"].items() for each in samples]
        values = [{name: each.get("values", each) for name, each in pairs} for pairs in saved]
    except (AttributeError, IndexError) as error:
        raise KeyError(error) from error
    return [Given(str(path), _json_values(each), are_outputs=True) for each in values]


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text} is too large for any type")
    return number


def _json_values(sample: dict[str, Any]) -> dict[str, Any]:
    return {name: _json_value(value) for name, value in sample.items()}


def _json_value(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("tensor"), str):
        raise ValueError(_PICKLED)
    if not isinstance(value.get("array"), str):
        return value
    # Early releases of Polygraphy wrote the bytes as they are.
    text = value["array"]
    data = text.encode("latin-1") if text.startswith("\x93") else base64.b64decode(text)
    return _npy(io.BytesIO(data), len(data))
