"""An engine on several ranks. MPI has to start its processes, so the caller's is not one of them:

caller  ->  mpirun  ->  python -m latens._ranks    rank 0: runs an Engine for the caller, over a socket
                    ->  python -m latens._ranks    rank 1: follows
"""

import contextlib
import ctypes
import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from latens._engine import Engine, Progress, native_options
from latens._native import Error, c_string, call, library

_CANCEL = "cancel"
_ENDED = "the ranks have stopped; standard error has the reason"


class RemoteEngine:
    """Has the methods of Engine."""

    def __init__(self, ranks: int, *arguments: object) -> None:
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            Path(folder, "arguments").write_bytes(pickle.dumps(arguments))
            listener.bind(f"{folder}/socket")
            listener.listen()
            listener.settimeout(0.1)
            command = [sys.executable, "-m", __name__, folder, str(ranks)]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            # In a session of its own, Ctrl-C reaches only the caller, and ends only a batch.
            self._job = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True
            )
            try:
                self._connection = self._accept(listener)
                self._result(None)
            except BaseException:
                self._job.terminate()
                self._job.wait()
                raise

    def _accept(self, listener: socket.socket) -> Connection:
        while self._job.poll() is None:
            with contextlib.suppress(TimeoutError):
                return Connection(listener.accept()[0].detach())
        raise Error(_ENDED)

    def _result(self, progress: Progress | None) -> Any:
        while True:
            kind, value = self._connection.recv()
            if kind == "log":
                logging.getLogger("latens").log(*value)
            elif kind == "progress" and progress:
                progress(*value)
            elif kind == "error":
                raise value
            elif kind == "result":
                return value

    def _call(self, method: str, *arguments: object, progress: Progress | None = None) -> Any:
        try:
            self._connection.send((method, arguments, progress is not None))
            return self._result(progress)
        except KeyboardInterrupt:
            self._connection.send(_CANCEL)
            with contextlib.suppress(Exception):
                self._result(None)
            raise
        except (EOFError, ConnectionError):
            raise Error(_ENDED) from None

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments, **more: self._call(method, *arguments, **more)

    def close(self) -> None:
        self._connection.close()
        self._job.wait()


class _Caller(logging.Handler):
    """Rank 0's end of the socket. The engine's threads log through it too."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        with socket.socket(socket.AF_UNIX) as end:
            end.connect(f"{folder}/socket")
            self.connection = Connection(end.detach())
        self._sending = threading.Lock()
        self._reported = (0, 0)

    def send(self, kind: str, value: object) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self.connection.send((kind, value))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", (record.levelno, record.getMessage()))

    def progress(self, done: int, total: int) -> None:
        if self.connection.poll():
            raise Error("the batch was interrupted")
        if (done, total) != self._reported:
            self._reported = done, total
            self.send("progress", self._reported)

    def serve(self, engine: Engine) -> None:
        while True:
            message = self.connection.recv()
            if message == _CANCEL:
                continue
            method, arguments, reports = message
            try:
                self.send("result", getattr(engine, method)(*arguments, *[self.progress] * reports))
            except Exception as error:
                self.send("error", error)


def _lead(folder: str, arguments: Any) -> None:
    caller, logger = _Caller(folder), logging.getLogger("latens")
    logger.addHandler(caller)
    logger.setLevel(logging.INFO)
    try:
        engine = Engine(*arguments)
    except Error as error:
        caller.send("error", error)
        return
    caller.send("result", None)
    with contextlib.closing(engine), contextlib.suppress(EOFError, ConnectionError):
        caller.serve(engine)


def _main(folder: str, ranks: str) -> None:
    rank = library.latens_launched_rank()
    if rank < 0:
        command = [os.fsencode(word) for word in (sys.executable, "-m", "latens._ranks", folder, ranks)]
        call(library.latens_launch_ranks, int(ranks), (ctypes.c_char_p * (len(command) + 1))(*command))
    model, options, _ = arguments = pickle.loads(Path(folder, "arguments").read_bytes())
    if rank == 0:
        _lead(folder, arguments)
        return
    with native_options(options) as handle:
        call(library.latens_engine_follow, c_string("model", model), handle)


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except Error as failure:
        sys.exit(f"latens: error: {failure}")
