"""The oracle's checkpoints, each written when a test first asks for it."""

import fcntl
import hashlib
from pathlib import Path

from drafter_models import DRAFTERS
from format_models import FORMATS
from oracle_models import (
    COMPRESSED,
    DRAFTS,
    DSPARKS,
    GROUPED,
    MODELS,
    PREDICTING,
    STEPS,
    TOP,
    VOCAB,
    published_config,
)

SOURCES = ["oracle.py", "oracle_dspark.py", "oracle_groups.py", "kimi_k3_reference.py"]
CODE = hashlib.sha256(b"".join(Path(__file__).with_name(name).read_bytes() for name in SOURCES)).hexdigest()


def recipe(name):
    """All that a checkpoint and its expected answers follow from."""
    if name in FORMATS:
        return (
            CODE,
            Path(__file__).with_name("oracle_formats.py").read_text(),
            FORMATS[name],
            STEPS,
            TOP,
            VOCAB,
        )
    if name in DRAFTERS:
        code = Path(__file__).with_name("oracle_drafters.py").read_text()
        return code, DRAFTERS[name], recipe(DRAFTERS[name]["target"])
    if name in DSPARKS:
        return DSPARKS[name], recipe(DSPARKS[name]["target"])
    spec = (MODELS | PREDICTING | GROUPED)[name]
    own = ["oracle_compressed.py", "deepseek_v4_reference.py"] if name in COMPRESSED else []
    code = CODE + "".join(Path(__file__).with_name(source).read_text() for source in own)
    return code, spec, published_config(spec), name in GROUPED, name in PREDICTING, DRAFTS, STEPS, TOP, VOCAB


class Oracle:
    """`oracle / NAME` is a checkpoint's folder, ROOT/KEY/NAME. Processes may share the root."""

    def __init__(self, root):
        self.root = Path(root)

    def __truediv__(self, name):
        home = self.root / hashlib.sha256(repr((name, recipe(name))).encode()).hexdigest()[:12]
        if not (home / "done").exists():
            import oracle  # which imports torch and transformers
            import oracle_compressed
            import oracle_drafters
            import oracle_formats

            drafter = (DSPARKS | DRAFTERS).get(name)
            target = drafter and self / drafter["target"]
            home.mkdir(parents=True, exist_ok=True)
            with (home / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not (home / "done").exists():
                    writers = dict.fromkeys(FORMATS, oracle_formats) | dict.fromkeys(
                        DRAFTERS, oracle_drafters
                    )
                    usual = oracle_compressed if name.removesuffix("-dspark") in COMPRESSED else oracle
                    writers.get(name, usual).write(home / name, target)
                    (home / "done").touch()
        return home / name
