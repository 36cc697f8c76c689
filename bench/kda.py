"""Times KDA decode against the GPU's bandwidth, and KDA prefill beside flash-linear-attention's.

    pip install fla-core
    python bench/kda.py build/latens

Latens's one call includes the convolutions, the gates and the output norm, so the peer gets its own
kernels for those. Its `chunk_kda` is also timed alone. The first run waits minutes for Triton's tuning.
"""

from pathlib import Path

import fla
import torch
import triton
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.kda import chunk_kda
from gpu_timing import normal, replay_microseconds
from harness import Json, count, make_parser, run_for_json, save

DECODE_BATCHES = [1, 8, 64]
PREFILL_SHAPES = [(1, 640), (1, 2048), (1, 8192), (8, 1024)]  # sequences, and the tokens of each
HEAD_DIM = 128
TAPS = 4
REPLAYS = 15


class Peer:
    """One layer's inputs, drawn as `latens bench kda` draws them, and the peer's kernels for it."""

    def __init__(self, sequences: int, tokens: int, heads: int) -> None:
        width = heads * HEAD_DIM
        self.inputs = [normal(sequences, tokens, width) for _ in "qkv"]
        self.filters = [0.5 * normal(width, TAPS) for _ in "qkv"]
        self.histories = [normal(sequences, width, TAPS) for _ in "qkv"]
        self.decay = normal(sequences, tokens, heads, HEAD_DIM)
        self.gate = normal(sequences, tokens, heads, HEAD_DIM)
        self.beta = normal(sequences, tokens, heads)
        self.a_log = 0.5 + 0.7 * normal(heads, dtype=torch.float32)
        self.decay_bias = -4.5 + 1.5 * normal(width, dtype=torch.float32)
        self.norm = 1 + 0.1 * normal(HEAD_DIM)
        self.state = 0.05 * normal(sequences, heads, HEAD_DIM, HEAD_DIM, dtype=torch.float32)

    def convolve(self) -> list[torch.Tensor]:
        return [
            causal_conv1d(x, weight, initial_state=history, output_final_state=True, activation="silu")[0]
            for x, weight, history in zip(self.inputs, self.filters, self.histories, strict=True)
        ]

    def core(self, qkv: list[torch.Tensor]) -> torch.Tensor:
        output: torch.Tensor = chunk_kda(
            *(x.view_as(self.decay) for x in qkv),
            self.decay,
            self.beta,
            A_log=self.a_log,
            dt_bias=self.decay_bias,
            initial_state=self.state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )[0]
        return output

    def layer(self) -> None:
        rms_norm_gated(self.core(self.convolve()), self.gate, self.norm, None, activation="sigmoid")


def time_peer(sequences: int, tokens: int, heads: int) -> tuple[float, float]:
    """Microseconds for the whole layer, and for chunk_kda alone."""
    with torch.inference_mode():
        peer = Peer(sequences, tokens, heads)
        qkv = peer.convolve()
        return replay_microseconds(peer.layer, REPLAYS), replay_microseconds(lambda: peer.core(qkv), REPLAYS)


def time_ours(program: Path, sequences: int, tokens: int, flags: list[str]) -> Json:
    shape = [f"--batch-size={sequences}", f"--input-len={tokens}"]
    return run_for_json(program, "bench", "kda", "--device=cuda", *shape, *flags)


def measure_decodes(program: Path, flags: list[str]) -> list[Json]:
    print("sequences   latens  state moved, of read bandwidth")
    rows = []
    for sequences in DECODE_BATCHES:
        ours = time_ours(program, sequences, 1, flags)
        time, share = ours["microseconds"], ours["state_bandwidth_share"]
        print(f"{sequences:9} {time:8.1f} {share:31.0%}")
        rows.append({"sequences": sequences, "latens_us": time, "state_bandwidth_share": share})
    return rows


def measure_prefills(program: Path, heads: int, flags: list[str]) -> list[Json]:
    print("sequences  tokens   latens      fla  speed-up  chunk_kda alone")
    rows = []
    for sequences, tokens in PREFILL_SHAPES:
        ours = time_ours(program, sequences, tokens, flags)["microseconds"]
        layer, core = time_peer(sequences, tokens, heads)
        print(f"{sequences:9} {tokens:7} {ours:8.1f} {layer:8.1f} {layer / ours:9.2f} {core:16.1f}")
        rows.append(
            {
                "sequences": sequences,
                "tokens": tokens,
                "latens_us": ours,
                "fla_us": layer,
                "chunk_kda_us": core,
            }
        )
    return rows


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--heads", type=count, default=32, help="heads of 128 elements (default: 32)")
    options, flags = parser.parse_known_args()
    flags.append(f"--heads={options.heads}")
    device = torch.cuda.get_device_name()
    print(f"{device}, {options.heads} heads of {HEAD_DIM}, in microseconds")
    results = {
        "device": device,
        "heads": options.heads,
        "versions": {"fla": fla.__version__, "torch": torch.__version__, "triton": triton.__version__},
        "decode": measure_decodes(options.program, flags),
        "prefill": measure_prefills(options.program, options.heads, flags),
    }
    save(options.output_json, results)


if __name__ == "__main__":
    main()
