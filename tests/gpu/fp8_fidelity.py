"""What W8A8 costs a real model, emulated on a CPU: `python -m tests.gpu.fp8_fidelity [MODEL]`.

transformers computes in float32, with its layers' weights and inputs rounded as the GPU's are.
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace.engine.models.rounding import rounded
from tailrace.kernels.gpu.fp8 import round_trip

CHUNKS, TOKENS = 6, 512


def by_row(x):
    scales = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def at_load(weight):
    return rounded(weight, "fp8", weight.device).decode()


CASES = {
    "--weights fp8, W8A16": (at_load, torch.clone),
    "--weights fp8, W8A8": (at_load, round_trip),
    "a scale for each channel, W8A16": (by_row, torch.clone),
    "a scale for each channel, W8A8": (by_row, round_trip),
    "a scale for each channel, W8A8 with one scale for each token": (by_row, by_row),
}


@torch.no_grad()
def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "\n".join(topics[topic] for topic in sorted(topics))[: 8 * CHUNKS * TOKENS]
    tokens = AutoTokenizer.from_pretrained(name)(text).input_ids[: CHUNKS * TOKENS]
    layers = [x for x in model.model.layers.modules() if isinstance(x, torch.nn.Linear)]
    weights = [layer.weight.data for layer in layers]

    def scores():
        chunks = torch.tensor(tokens).view(CHUNKS, 1, TOKENS)
        logits = (model(chunk, logits_to_keep=TOKENS // 2).logits[0] for chunk in chunks)
        return torch.cat([each.log_softmax(1) for each in logits])

    p = scores()
    for case, (of_weights, of_inputs) in CASES.items():
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.data = of_weights(weight)
        hooks = [x.register_forward_pre_hook(lambda _, a, f=of_inputs: f(*a)) for x in layers]
        q = scores()
        divergence, same = (p.exp() * (p - q)).sum(1).mean(), p.argmax(1) == q.argmax(1)
        print(f"{case}: KL {divergence:.4f}, same top token {same.float().mean():.1%}", flush=True)
        for hook in hooks:
            hook.remove()


if __name__ == "__main__":
    main(*sys.argv[1:])
