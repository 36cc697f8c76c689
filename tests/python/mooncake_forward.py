"""Mooncake's C API over its Python client, for tests/mooncake/forward.c. Values must lie in registered
memory, as RDMA requires and TCP does not check."""

import os
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_ssize_t,
    c_void_p,
    cast,
    string_at,
)

from mooncake.store import MooncakeDistributedStore

stores = [None]  # a handle is an index
regions = []  # (store, start, end)


def text(address):
    return string_at(address).decode()


def texts(address, count):
    return [key.decode() for key in (c_char_p * count).from_address(address)]


def numbers(address, count):
    return list((c_size_t * count).from_address(address))


def give(results, kind, address):
    (kind * len(results)).from_address(address)[:] = results
    return 0


def create(*_):
    stores.append(MooncakeDistributedStore())
    return len(stores) - 1


def setup(store, host, metadata, lent, buffer, protocol, device, master):
    return store.setup(text(host), text(metadata), lent, buffer, text(protocol), text(device), text(master))


def register_buffer(store, buffer, size, *_):
    regions.append((store, buffer, buffer + size))
    return store.register_buffer(buffer, size)


def registered(store, values, sizes, count):
    values, sizes = numbers(values, count), numbers(sizes, count)
    for value, size in zip(values, sizes, strict=True):
        if not any(owner is store and start <= value <= end - size for owner, start, end in regions):
            os.abort()
    return values, sizes


def batch_get_into(store, keys, values, sizes, count, results, *_):
    lengths = store.batch_get_into(texts(keys, count), *registered(store, values, sizes, count))
    return give(lengths, c_int64, results)


def batch_put_from(store, keys, values, sizes, count, _replicas, results, *_):
    codes = store.batch_put_from(texts(keys, count), *registered(store, values, sizes, count))
    return give(codes, c_int, results)


def batch_is_exist(store, keys, count, results, *_):
    return give(store.batch_is_exist(texts(keys, count)), c_int, results)


CALLS = {
    call.__name__: call
    for call in (create, setup, register_buffer, batch_get_into, batch_put_from, batch_is_exist)
}
CALLS["destroy"] = lambda store, *_: store.close()
CALLS["remove"] = lambda store, key, force, *_: store.remove(text(key), bool(force & 1))


@CFUNCTYPE(c_ssize_t, c_char_p, POINTER(c_size_t))
def dispatch(name, arguments):
    store = None if name == b"create" else stores[arguments[0]]
    return CALLS[name.decode()](store, *arguments[1:8])


def install(address):
    c_void_p.from_address(address).value = cast(dispatch, c_void_p).value
