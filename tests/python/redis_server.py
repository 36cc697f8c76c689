"""A real redis-server on a free loopback port, for tests of the pool."""

import signal
import socket
import subprocess
import tempfile
from urllib.parse import quote

from serving import PATIENCE, wait_for


class RedisServer:
    """A context manager. Nothing is saved, so a restart empties it. Keys are str and values are bytes."""

    def __init__(self, password=None, maxmemory=None, policy="noeviction"):
        self._password = password
        self._options = ["--maxmemory", str(maxmemory or 0), "--maxmemory-policy", policy]
        self._options += ["--requirepass", password] if password else []
        self._folder = tempfile.TemporaryDirectory()
        self.process = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        credentials = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis://{credentials}127.0.0.1:{self.port}"

    def __enter__(self):
        self.restart()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def restart(self):
        """Starts it on the same port, whether or not it is running."""
        self.kill()
        command = [
            "redis-server",
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
            *self._options,
        ]
        self.process = subprocess.Popen(command, cwd=self._folder.name, stdout=subprocess.DEVNULL)
        try:
            wait_for(self._answers, "redis-server to start")
        except BaseException:
            self.kill()
            raise

    def _answers(self):
        assert self.process.poll() is None, "redis-server has exited"
        try:
            return self.command("PING") == b"PONG"
        except ConnectionError:
            return False

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def list_keys(self):
        return sorted(key.decode() for key in self.command("KEYS", "*"))

    def get(self, key):
        return self.command("GET", key)

    def set(self, key, value):
        self.command("SET", key, value)

    def command(self, *words):
        with (
            socket.create_connection(("127.0.0.1", self.port), PATIENCE) as link,
            link.makefile("rwb") as stream,
        ):
            if self._password:
                _exchange(stream, ["AUTH", self._password])
            return _exchange(stream, words)


def _exchange(stream, words):
    stream.write(b"*%d\r\n" % len(words))
    for word in words:
        data = word if isinstance(word, bytes) else str(word).encode()
        stream.write(b"$%d\r\n%b\r\n" % (len(data), data))
    stream.flush()
    return _read_reply(stream)


def _read_reply(stream):
    kind, text = stream.read(1), stream.readline()[:-2]
    if kind == b"+":
        return text
    if kind == b":":
        return int(text)
    if kind == b"$":
        return None if text == b"-1" else stream.read(int(text) + 2)[:-2]
    if kind == b"*":
        return [_read_reply(stream) for _ in range(int(text))]
    raise AssertionError(f"redis-server replied {kind + text!r}")
