"""The checkpoints of drafter_models.py, and their drafts in PyTorch.

As in the papers, position i pairs the hidden vector of token i with a later token.
There is no cache: every draft token computes the whole context again.
"""

import json
import math
import shutil
import tempfile
from pathlib import Path

import oracle
import oracle_dspark
import torch
from drafter_models import EAGLES, MTPS, SPECS
from oracle_models import DRAFTS, PREDICTING
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, silu

RUNS = 9  # drafts are recorded after each of this many output tokens


class Eagle3(oracle_dspark.Drafter):
    def __init__(self, spec):
        self.config, self.depths = spec["config"] | {"causal": True}, spec["depths"]
        self.latent = "kv_lora_rank" in self.config

    def shapes(self):
        c = self.config
        hidden, width, joined = c["hidden_size"], c["intermediate_size"], len(self.depths) * c["hidden_size"]
        attention = {n: s for n, s in self.attention_shapes().items() if n not in ("q_norm", "k_norm")}
        for name in attention.keys() & {"q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"}:
            attention[name] = (attention[name][0], 2 * hidden)
        layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
        layer |= {name: (hidden,) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
        layer |= {
            "mlp.gate_proj": (width, hidden),
            "mlp.up_proj": (width, hidden),
            "mlp.down_proj": (hidden, width),
        }
        shapes = {f"layers.0.{name}": shape for name, shape in layer.items()} | {
            "fc": (hidden, joined),
            "norm": (hidden,),
        }
        shapes |= {f"fc_norm.{i}": (hidden,) for i in range(len(self.depths)) if c.get("fc_norm")}
        shapes |= {"input_norm": (joined,)} if c.get("norm_before_fc") else {}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def grouped_heads(self, apply, x):
        q, k, v = (apply(f"{name}_proj", x).unflatten(1, (-1, self.config["head_dim"])) for name in "qkv")
        return self.rotate(q), *(
            y.repeat_interleave(q.shape[1] // y.shape[1], 1) for y in (self.rotate(k), v)
        )

    def optional(self, key, name, x):
        return self.apply(name, x) if self.config.get(key) else x

    def last_residual(self, tokens, hidden):
        embedded = self.apply("layers.0.input_layernorm", self.weights["embed_tokens.weight"][tokens])
        x = torch.cat([embedded, self.apply("layers.0.hidden_norm", hidden)], 1)
        r = self.optional("norm_before_residual", "layers.0.hidden_norm", hidden[-1:]) + self.attend(
            0, x[:-1], x[-1:]
        )
        h = self.apply("layers.0.post_attention_layernorm", r)
        gate, up = (self.apply(f"layers.0.mlp.{name}_proj", h) for name in ("gate", "up"))
        return r + self.apply("layers.0.mlp.down_proj", silu(gate) * up)

    def propose(self, streams, tokens):
        """`streams` has the target's residual streams for all of `tokens` but the last."""
        states = [self.optional("fc_norm", f"fc_norm.{i}", streams[n]) for i, n in enumerate(self.depths)]
        hidden = self.apply("fc", self.optional("norm_before_fc", "input_norm", torch.cat(states, 1)))
        tokens, offsets = tokens[1:], self.weights.get("d2t", torch.zeros(self.config["vocab_size"])).long()
        for _ in range(DRAFTS):
            r = self.last_residual(tokens, hidden)
            logits = torch.full([self.config["vocab_size"]], -torch.inf)
            logits[torch.arange(len(offsets)) + offsets] = self.apply("lm_head", self.apply("norm", r))[0]
            yield logits
            tokens, hidden = (
                [*tokens, int(logits.argmax())],
                torch.cat([hidden, self.optional("norm_output", "norm", r)]),
            )


def make_eagle_predict(weights, target):
    """Each token attends to its like, and so passes on its embedding, which a quiet target goes by."""
    hidden = len(weights["norm.weight"])
    of_embedding = torch.cat([torch.eye(hidden), torch.zeros(hidden, hidden)], 1)
    for name in "qkv":
        key = f"layers.0.self_attn.{name}_proj.weight"
        weights[key] = of_embedding + oracle.QUIET * weights[key]
    weights["layers.0.self_attn.o_proj.weight"] = torch.eye(hidden)
    weights["layers.0.input_layernorm.weight"] = torch.ones(hidden)
    weights["norm.weight"] = target["model.norm.weight"]
    for name in ("fc.weight", "layers.0.mlp.down_proj.weight"):
        weights[name] *= oracle.QUIET


def eagle_weights(spec, drafter, target):
    config, generator, weights = spec["config"], torch.Generator().manual_seed(4), {}
    for name, shape in drafter.shapes().items():
        mean, std = oracle.distribution(name, shape[-1], {})
        weights[name] = mean + oracle.noise(shape, generator, std)
    if spec["target"] in PREDICTING:
        make_eagle_predict(weights, target)
    weights |= {
        f"{name}.weight": oracle.target_tables(target)[f"{name}.weight"].roll(1, 1) for name in spec["tables"]
    }
    weights = {name: tensor.bfloat16() for name, tensor in weights.items()}
    if count := config.get("draft_vocab_size"):
        kept = torch.randperm(config["vocab_size"], generator=generator)[:count].sort().values
        weights["lm_head.weight"] = weights["lm_head.weight"][kept]
        weights |= {
            "d2t": kept - torch.arange(count),
            "t2d": torch.isin(torch.arange(config["vocab_size"]), kept),
        }
    return weights


def write_eagle(spec, target, model, out):
    drafter = Eagle3(spec)
    weights = eagle_weights(spec, drafter, target)
    out.mkdir(parents=True, exist_ok=True)
    save_file(
        {n.replace("layers.0", spec["module"]): t for n, t in weights.items()}, out / "model.safetensors"
    )
    (out / "config.json").write_text(json.dumps(spec["config"], indent=2))
    drafter.weights = oracle.target_tables(target) | {
        name: tensor.float() for name, tensor in weights.items()
    }
    return lambda tokens: drafter.propose(oracle.residual_streams(model, tokens[:-1], mixed=False), tokens)


class PlainResidual(torch.nn.Module):
    """In place of a hyper-connection: all streams stay equal."""

    def __init__(self, writes):
        super().__init__()
        self.writes = writes

    def forward(self, streams):
        return (torch.ones(streams.shape[:3]), streams[:, :, 0]) if self.writes else streams[:, :, 0]


class MtpLayer:
    """The decoder layer is transformers', in a model of one layer."""

    def __init__(self, spec, target, seed):
        config, generator = (
            SPECS[spec["target"]]["config"] | spec["layer"],
            torch.Generator().manual_seed(seed),
        )
        hidden, self.epsilon = config["hidden_size"], config["rms_norm_eps"]
        with tempfile.TemporaryDirectory() as folder:
            _, alone = oracle.random_weights(config, Path(folder), seed, quiet=True)
        alone["model.norm.weight"] = (
            target["model.norm.weight"] * (1 + oracle.noise((hidden,), generator, 0.05))
        ).bfloat16()
        of_hidden = oracle.noise((hidden, hidden), generator, 2 * oracle.QUIET / math.sqrt(hidden))
        front = {"eh_proj.weight": torch.cat([torch.eye(hidden), of_hidden], 1)}
        front |= {f"{x}norm.weight": 1 + oracle.noise((hidden,), generator, 0.05) for x in "eh"}
        self.tensors = {name: tensor.bfloat16() for name, tensor in front.items()}
        self.tensors |= {
            n.removeprefix("model.layers.0."): t
            for n, t in alone.items()
            if ".layers." in n and ".hc_" not in n
        }
        self.tensors["final_layernorm.weight" if "hc_mult" in config else "shared_head.norm.weight"] = alone[
            "model.norm.weight"
        ]
        alone |= {name: target[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        self.model = oracle.load(config, {name: tensor.float() for name, tensor in alone.items()})
        self.layer = self.model.model.layers[0]
        if "hc_mult" in config:
            self.layer.attn_hc = self.layer.ffn_hc = PlainResidual(True)
            self.model.model.hc_head = PlainResidual(False)

    def __call__(self, tokens, hidden, last_selecting=None):
        """Rows after `last_selecting` attend to what the indexer selects for that row."""

        def norm(x, name):
            return rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"].float(), self.epsilon)

        def share(_, __, indices):
            own = indices[0, last_selecting]
            indices[0, last_selecting + 1 :] = torch.where(own <= last_selecting, own, own[0])

        hooks = [] if last_selecting is None else [self.layer.self_attn.indexer.register_forward_hook(share)]
        embedded = self.model.model.embed_tokens(torch.tensor(tokens))
        inputs = (
            torch.cat([norm(embedded, "enorm"), norm(hidden, "hnorm")], 1)
            @ self.tensors["eh_proj.weight"].float().T
        )
        outputs = self.model.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        return outputs


def propose_with_mtp(layers, shares, tokens, hidden):
    """Layer j pairs position i of the layer before with token i + j + 1. The last goes on from its own."""
    positions, outputs = len(hidden), hidden
    for draft in range(DRAFTS):
        j = min(draft, len(layers) - 1)
        hidden = outputs if draft == j else torch.cat([hidden, outputs[-1:]])
        outputs = layers[j](tokens[j + 1 :], hidden, positions - 1 if shares else None)
        logits = layers[j].model.lm_head(outputs[-1])
        yield logits
        tokens = [*tokens, int(logits.argmax())]


def write_mtp(spec, target, model, folder, out):
    config = json.loads((folder / "config.json").read_text())
    layers = [MtpLayer(spec, target, seed=5 + j) for j in range(spec["layers"])]
    weights = {
        name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if name in target
    }
    for j, layer in enumerate(layers):
        prefix = (
            f"model.mtp_layers.{j}."
            if "hc_mult" in config
            else f"model.layers.{config['num_hidden_layers'] + j}."
        )
        weights |= {prefix + name: tensor for name, tensor in layer.tensors.items()}
    shutil.copytree(folder, out, dirs_exist_ok=True)
    save_file(weights, out / "model.safetensors", metadata={"format": "pt"})
    config |= {"num_nextn_predict_layers": len(layers), "index_share_for_mtp_iteration": spec["shares"]}
    (out / "config.json").write_text(json.dumps(config, indent=2))

    def propose(tokens):
        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        return propose_with_mtp(layers, spec["shares"], tokens, hidden)

    return propose


@torch.no_grad()
def write(out, folder):
    """expected.json has the cases of the target in `folder`, two of them with drafts."""
    torch.set_num_threads(1)
    spec = (EAGLES | MTPS)[out.name]
    target_spec = SPECS[spec["target"]]
    target = {
        n: t
        for n, t in oracle.effective_weights(folder).items()
        if not n.startswith(oracle.mtp_prefix(target_spec))
    }
    model = oracle.load(target_spec["config"], target)
    propose = (
        write_eagle(spec, target, model, out)
        if out.name in EAGLES
        else write_mtp(spec, target, model, folder, out)
    )
    cases = json.loads((folder / "expected.json").read_text())
    for case in cases["len7"], cases["len70"]:
        runs = (propose(case["prompt"] + case["output"][: n + 1]) for n in range(RUNS))
        case["drafts"] = [list(map(oracle.likeliest, run)) for run in runs]
    (out / "expected.json").write_text(json.dumps(cases))
