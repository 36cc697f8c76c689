"""Where a model's choice of experts or of positions hangs by so little that rounding may tip it."""

import functools

import oracle
import torch
from oracle_models import MODELS, PREDICTING


class Margins(torch.overrides.TorchFunctionMode):
    """Watches every top-k of a forward pass. `gaps` has, for each of them, by token and by group, the gap
    between the last score taken and the first one left, in standard deviations of those scores. At `tipped`,
    an index into all that, the two change places."""

    def __init__(self, count, tipped=None):
        super().__init__()
        self.count, self.tipped, self.gaps = count, tipped, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk) or result.values.shape[-1] == args[0].shape[-1]:
            return result
        scores, k = args[0].reshape(self.count, -1, args[0].shape[-1]).clone(), result.values.shape[-1]
        visible = scores.masked_fill(scores < -1e30, torch.nan)
        ranked, order = visible.nan_to_num(-torch.inf).sort(descending=True)
        if self.tipped and self.tipped[0] == len(self.gaps):
            row = self.tipped[1:]
            taken = result.indices.reshape(self.count, -1, k)[row]
            pair = order[row][k - 1 : k + 1]
            scores[row][pair[torch.isin(pair, taken)]] = -torch.inf
            result = function(scores.reshape(args[0].shape), *args[1:], **kwargs or {})
        spread = (visible - visible.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        self.gaps.append(((ranked[..., k - 1] - ranked[..., k]) / spread).nan_to_num(torch.inf, torch.inf))
        return result


@functools.cache
def load(folder):
    spec, weights = (MODELS | PREDICTING)[folder.name], oracle.effective_weights(folder)
    drafter = oracle.mtp_prefix(spec) if spec["mtp"] else ()
    return oracle.load(
        spec["config"], {name: w for name, w in weights.items() if not name.startswith(drafter)}
    )


@torch.no_grad()
def run(folder, tokens, tipped=None):
    """The last token's log-probability, and the gaps before it."""
    model = load(folder)
    with Margins(len(tokens) - 1, tipped) as watcher:
        logits = model(torch.tensor([tokens[:-1]])).logits[0, -1]
    return logits.log_softmax(0)[tokens[-1]].item(), watcher.gaps


def last_margin(folder, tokens):
    """The smallest gap at the position that predicts the last token."""
    return min((gaps[-1].min().item() for gaps in run(folder, tokens)[1]), default=torch.inf)


def outcomes(folder, tokens, bound):
    """The last token's log-probability as it is, and with each gap under `bound` in turn tipped."""
    logprob, all_gaps = run(folder, tokens)
    yield "as it is", logprob
    for choice, gaps in enumerate(all_gaps):
        for position, group in (gaps < bound).nonzero().tolist():
            tie = f"with a gap of {gaps[position, group]:.1g} deviations at position {position} tipped"
            yield tie, run(folder, tokens, (choice, position, group))[0]
