"""The C library, through ctypes. Calls release the interpreter's lock.

No argument types are declared, so pass ctypes objects; a plain `int` goes as a C int.
"""

import array
import ctypes
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from latens import _structs

FOLDER = Path(__file__).with_name("native")
INVALID, UNSUPPORTED = 1, 2

library = ctypes.CDLL(os.environ.get("LATENS_LIBRARY") or str(FOLDER / "liblatens.so"))
library.latens_version.restype = ctypes.c_char_p
library.latens_tokenizer_named_token.restype = ctypes.c_char_p
library.latens_engine_describe.restype = ctypes.POINTER(_structs.EngineInfo)
library.latens_engine_next.restype = ctypes.POINTER(_structs.Output)
library.latens_parser_part.restype = ctypes.POINTER(_structs.Part)
library.latens_lease_describe.restype = ctypes.POINTER(_structs.LeaseInfo)


class Error(Exception):
    """A failure in Latens. `param` names the argument or option at fault, or is empty."""

    def __init__(self, message: str, param: str = "") -> None:
        super().__init__(message)
        self.param = param


class ArgumentError(Error, ValueError):
    """An argument is wrong, or asks for something that is not implemented."""


class OutOfPagesError(Error):
    """Other leases hold the pages that a sequence needs."""


def refuse(param: str, complaint: str) -> ArgumentError:
    return ArgumentError(f"'{param}' {complaint}", param)


def exception(error: _structs.Error) -> Error:
    message, param = error.message.decode(), error.param.decode(errors="replace")
    if error.status in (INVALID, UNSUPPORTED):
        return ArgumentError(message, param)
    return (OutOfPagesError if param == "pages" else Error)(message, param)


def call(function: Any, *arguments: Any) -> None:
    """Calls a function that ends with a latens_error, and raises its failure."""
    error = _structs.Error()
    if function(*arguments, ctypes.byref(error)):
        raise exception(error)


def create(function: Any, *arguments: Any) -> ctypes.c_void_p:
    """The handle that a constructor makes."""
    handle = ctypes.c_void_p()
    call(function, *arguments, ctypes.byref(handle))
    return handle


def version() -> str:
    return str(library.latens_version().decode())


# ctypes wraps integers around and cuts strings at NUL, without a word. These refuse instead.


def int32(param: str, value: int) -> int:
    if not hasattr(value, "__index__") or not -(2**31) <= operator.index(value) < 2**31:
        raise refuse(param, f"must be a 32-bit integer, not {value!r}")
    return operator.index(value)


def int32_array(param: str, values: Iterable[int]) -> ctypes.Array[ctypes.c_int32]:
    try:
        items = array.array("i", iter(values))
    except (TypeError, OverflowError) as error:
        raise refuse(param, f"must be 32-bit integers: {error}") from None
    return (ctypes.c_int32 * len(items)).from_buffer(items)


def c_string(param: str, text: str) -> bytes:
    if not isinstance(text, str) or "\0" in text:
        raise refuse(param, "must be text without NUL")
    return os.fsencode(text)
