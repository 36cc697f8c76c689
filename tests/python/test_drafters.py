"""EAGLE-3 and every kind of MTP layer propose what their definitions do, and change no answer."""

import collections
import json
import shutil
import subprocess

import pytest
from drafter_models import AUX, DRAFTERS, EAGLES, MTPS
from oracle_models import DRAFTS
from parity import TOLERANCE, check, check_together, counters, draft_logits, drafting, errors, load_cases

pytestmark = pytest.mark.device


def model_and_flags(oracle, name):
    if name in MTPS:
        return oracle / name, drafting("mtp")
    return oracle / EAGLES[name]["target"], drafting("eagle3", model=str(oracle / name))


@pytest.mark.parametrize(
    "name, ranks",
    [
        *((name, {}) for name in DRAFTERS),
        ("glm_moe_dsa-eagle3", {"tp": 2, "dcp": 2, "pp": 2}),
        ("qwen2-odd-eagle3", {"tp": 2, "pp": 2}),
        ("dense-3-mtp", {"tp": 2, "dcp": 2}),
        ("hy_v4-mtp", {"pp": 2}),
    ],
    ids=str,
)
def test_draft_logits_cold_and_after_hits(build_dir, device, oracle, name, ranks):
    """The prompts are cold, a resend, a next turn, and one that continues a fork in the middle of a page."""
    long, other = (load_cases(oracle / name)[label] for label in ("len70", "len7"))
    asked, reply = [(other, 0), (long, 0), (long, 0), (long, 3), (other, 3)], 8
    model, (_, config) = model_and_flags(oracle, name)
    compared = collections.Counter()
    for line in draft_logits(
        build_dir, model, asked, reply, {"device": device, "speculative-config": config} | ranks
    ):
        case, given = asked[line["prompt"]]
        assert bool(line["cached"]) == (line["prompt"] >= 2)
        if line["generated"] + DRAFTS < reply:  # later ones would lie past the end of the reply
            expected = case["drafts"][given + line["generated"] - 1][line["draft"]]
            assert max(errors(expected, line["top"])) < TOLERANCE
            compared[line["prompt"]] += 1
    assert len(compared) == len(asked)


@pytest.mark.parametrize(
    "name, layout, lost",
    [
        ("dense-mtp-eagle3", "", 1),
        ("hybrid-mtp-eagle3", "", 0),
        ("dense-3-mtp", "--max-num-batched-tokens 5 --block-size 1", 3),
        ("hybrid-2-mtp", "", 0),
    ],
)
def test_answers_and_hits(serve, oracle, name, layout, lost):
    """A hit loses a token for each draft layer, unless a checkpoint keeps their hidden vectors."""
    model, flags = model_and_flags(oracle, name)
    cases = load_cases(model)
    with serve(model, *flags, *layout.split(), "--threads", 1) as server:
        check_together(server, [cases[label] for label in ("len1", "len7", "len50", "len70")], count=12)
        assert [check(server, cases["len70"], count=10) for _ in range(2)] == [0, 69 - lost]
        assert check(server, cases["len70"], given=12, count=9) == 79 - lost
        _, drafted, accepted = counters(server)
    assert drafted / 5 < accepted < drafted


def test_what_cannot_draft_is_refused_by_name(build_dir, oracle, tmp_path):
    def complaint(model, *flags):
        command = [build_dir / "latens", "run", model, "a", "--device", "cpu", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1
        return result.stderr

    spec, drafter = (
        EAGLES["qwen2-odd-eagle3"],
        shutil.copytree(oracle / "qwen2-odd-eagle3", tmp_path / "drafter"),
    )
    assert 'with "method": "eagle3"' in complaint(drafter)
    for change, words in [
        ({"architectures": ["LlamaForCausalLM"]}, "eagle3 needs the architecture"),
        ({"num_hidden_layers": 2}, "of 2 layers is not supported"),
        ({AUX: None}, "must be given for a target of only 3 layers"),
        ({AUX: [0, 1, 4]}, "the target has only 3"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"draft_vocab_size": 100}, "lm_head.weight"),
        ({"norm_before_fc": False}, "input_norm.weight"),
    ]:
        (drafter / "config.json").write_text(json.dumps(spec["config"] | change))
        assert words in complaint(oracle / spec["target"], *drafting("eagle3", model=str(drafter)))
