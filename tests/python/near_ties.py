"""Where a model's choice of experts or of positions hangs by so little that rounding may tip it."""

import functools

import oracle
import torch
from oracle_models import MODELS, PREDICTING


class Margins(torch.overrides.TorchFunctionMode):
    """Watches every top-k of a forward pass. For each token, `least` is the smallest gap between the last
    score taken and the first one left, in standard deviations of those scores."""

    def __init__(self, count):
        super().__init__()
        self.least = torch.full((count,), torch.inf)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk) and result.values.shape[-1] < args[0].shape[-1]:
            scores, k = args[0].reshape(len(self.least), -1, args[0].shape[-1]), result.values.shape[-1]
            scores = scores.masked_fill(scores < -1e30, torch.nan)  # not visible
            ranked = scores.nan_to_num(-torch.inf).sort(descending=True).values
            spread = (scores - scores.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
            gaps = ((ranked[..., k - 1] - ranked[..., k]) / spread).nan_to_num(torch.inf, torch.inf)
            self.least = self.least.minimum(gaps.amin(-1))
        return result


@functools.cache
def load(folder):
    spec, weights = (MODELS | PREDICTING)[folder.name], oracle.effective_weights(folder)
    drafter = oracle.mtp_prefix(spec) if spec["mtp"] else ()
    return oracle.load(
        spec["config"], {name: w for name, w in weights.items() if not name.startswith(drafter)}
    )


@torch.no_grad()
def margins(folder, tokens):
    model = load(folder)
    with Margins(len(tokens)) as watcher:
        model(torch.tensor([tokens]))
    return watcher.least.tolist()
