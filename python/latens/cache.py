"""The prefix cache: which pages hold a sequence's rows. It touches no tensor. One thread at a time uses a
cache and its leases."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any

from latens import _structs
from latens._native import Error, call, create, int32, int32_array, library


def _sequence(tokens: Iterable[int], salt: str) -> Any:
    array, text = int32_array("tokens", tokens), salt.encode()
    return ctypes.byref(
        _structs.Sequence(ctypes.sizeof(_structs.Sequence), array, len(array), text, len(text))
    )


class PrefixCache:
    """Lends pages to sequences, keeps what they publish, and evicts it when pages run short."""

    def __init__(self, page_count: int, page_size: int) -> None:
        size = ctypes.sizeof(_structs.PrefixCacheConfig)
        config = _structs.PrefixCacheConfig(
            size, int32("page_count", page_count), int32("page_size", page_size)
        )
        self.page_count, self.page_size = page_count, page_size
        self._handle = create(library.latens_prefix_cache_create, ctypes.byref(config))
        weakref.finalize(self, library.latens_prefix_cache_destroy, self._handle).atexit = False

    @property
    def available(self) -> int:
        """The pages that no lease holds."""
        return int(library.latens_prefix_cache_available(self._handle))

    def lookup(self, tokens: Iterable[int], salt: str = "") -> int:
        """The `cached_count` that a lease would get now."""
        count = ctypes.c_size_t()
        call(library.latens_prefix_cache_lookup, self._handle, _sequence(tokens, salt), ctypes.byref(count))
        return count.value

    def open(self, tokens: Iterable[int], salt: str = "") -> "Lease":
        """Holds a page for every token, or raises OutOfPagesError. Only equal salts share prefixes."""
        return Lease(self, create(library.latens_lease_open, self._handle, _sequence(tokens, salt)))

    def clear(self) -> None:
        """Forgets every prefix. Open leases go on, and add nothing more."""
        library.latens_prefix_cache_clear(self._handle)


class Lease:
    """One sequence's pages, from PrefixCache.open. It holds them until `close`, or the end of a `with`."""

    def __init__(self, cache: PrefixCache, handle: ctypes.c_void_p) -> None:
        self._cache = cache
        self._handle: ctypes.c_void_p | None = handle

    def _open_handle(self) -> ctypes.c_void_p:
        if self._handle is None:
            raise Error("the lease is closed")
        return self._handle

    def _info(self) -> Any:
        return library.latens_lease_describe(self._open_handle()).contents

    def __len__(self) -> int:
        return int(self._info().token_count)

    @property
    def cached_count(self) -> int:
        """Leading tokens whose rows were found. The last token is never among them."""
        return int(self._info().cached_count)

    @property
    def published_count(self) -> int:
        """Where the rows that this lease may write begin."""
        return int(self._info().published_count)

    @property
    def pages(self) -> list[int]:
        """The page table. Appending lengthens it, and publishing may change any entry."""
        info = self._info()
        return list(info.pages[: info.page_count])

    @property
    def copy(self) -> tuple[int, int] | None:
        """After a hit that ends within a page: (from, to), to be copied in every layer first."""
        info = self._info()
        return None if info.copy_from < 0 else (info.copy_from, info.copy_to)

    def slots(self) -> list[int]:
        """Those of the tokens that are not published yet."""
        info, size = self._info(), self._cache.page_size
        return [
            info.pages[at // size] * size + at % size for at in range(info.published_count, info.token_count)
        ]

    def append(self, tokens: Iterable[int]) -> None:
        """Adds tokens and pages for them, or raises OutOfPagesError and changes nothing."""
        array = int32_array("tokens", tokens)
        call(library.latens_lease_append, self._open_handle(), array, ctypes.c_size_t(len(array)))

    def truncate(self, count: int) -> None:
        """Keeps the first `count` tokens, which include all that are published."""
        call(library.latens_lease_truncate, self._open_handle(), ctypes.c_size_t(int32("count", count)))

    def publish(self, count: int | None = None) -> None:
        """Says that the rows of the first `count` tokens, or of all, are written and final."""
        count = len(self) if count is None else int32("count", count)
        call(library.latens_lease_publish, self._open_handle(), ctypes.c_size_t(count))

    def close(self) -> None:
        library.latens_lease_close(self._handle)
        self._handle = None

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
