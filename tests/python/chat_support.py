"""The two sides of the chat template tests: our driver, and jinja2 as transformers configures it."""

import functools
import json
import subprocess
from contextlib import contextmanager
from datetime import datetime

import jinja2
import jinja2.ext
import jinja2.sandbox


@contextmanager
def chat_driver(build_dir):
    """Gives a function that sends its keyword arguments to the driver and returns the reply."""
    pipe = subprocess.PIPE
    with subprocess.Popen([build_dir / "tests" / "chat_driver"], stdin=pipe, stdout=pipe) as process:

        def ask(**request):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask
    assert process.returncode == 0


class Generation(jinja2.ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        line = next(parser.stream).lineno
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller):
        return caller()


def raise_exception(message):
    raise jinja2.TemplateError(message)


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


# Unlike transformers', this sandbox lets a template change its lists, and has `from_json`.
ENVIRONMENT = jinja2.sandbox.SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
)
ENVIRONMENT.filters.update(tojson=tojson, from_json=json.loads)
ENVIRONMENT.globals.update(
    raise_exception=raise_exception, strftime_now=lambda text: datetime.now().strftime(text)
)
compile_template = functools.cache(ENVIRONMENT.from_string)


def reference(source, variables):
    """What jinja2 renders from a copy of the variables."""
    return compile_template(source).render(json.loads(json.dumps(variables)))
