"""Tiny checkpoints with a multi-token-prediction layer, named and laid out as published."""

import copy
import string
import tempfile

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers.modeling_layers import MtpModel

from tests.support.checkpoints import VOCAB, built, byte_tokenizer, randomize, tiny_model

PREDICTING = ("deepseek-v3", "glm4-moe")
PLAINLY_PREDICTING = ("qwen3.5", "qwen3.5-moe", "qwen3-next", "hy3")


class PlainPredictor(torch.nn.Module):
    """An MTP layer for the families whose own transformers skips: a model of one layer, which is
    fed the merged embedding and state."""

    def __init__(self, model):
        super().__init__()
        config, hidden = copy.deepcopy(model.config), model.config.hidden_size
        self.in_next_layer = config.model_type == "hy_v3"
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        config.mlp_layer_types = ["sparse"]
        norm, eps = type(model.model.norm), config.rms_norm_eps
        self.embed = model.get_input_embeddings().__call__
        self.layers = torch.nn.ModuleDict(
            {
                "token_norm": norm(hidden, eps),
                "state_norm": norm(hidden, eps),
                "merge": torch.nn.Linear(2 * hidden, hidden, bias=False),
                "body": built(config),
            }
        )
        randomize(self.layers, seed=1)

    def forward(self, states, tokens):
        own = self.layers
        merged = own.merge(
            torch.cat([own.token_norm(self.embed(tokens)), own.state_norm(states)], -1)
        )
        return own.body.model(inputs_embeds=merged, use_cache=False).last_hidden_state

    def published(self, layers):
        """Its tensors by their published names, in a model of so many layers."""
        own = self.layers
        around = own.merge, own.token_norm, own.state_norm, own.body.model.norm
        root, inner = "mtp.", "mtp.layers.0."
        names = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        if self.in_next_layer:
            root = inner = f"model.layers.{layers}."
            names = "eh_proj", "enorm", "hnorm", "final_layernorm"
        with tempfile.TemporaryDirectory() as folder:
            own.body.save_pretrained(folder)
            saved = load_file(f"{folder}/model.safetensors")
        split = ((name.partition("layers.0.")[2], tensor) for name, tensor in saved.items())
        tensors = {inner + name: tensor for name, tensor in split if name}
        return tensors | {f"{root}{n}.weight": m.weight for n, m in zip(names, around, strict=True)}


def tiny_pair(kind):
    """A random model and its MTP layer, both of transformers' own modules."""
    model = tiny_model(kind)
    if kind in PLAINLY_PREDICTING:
        return model, PlainPredictor(model).eval()
    host = copy.copy(model)
    host.config = config = copy.deepcopy(model.config)
    if hasattr(config, "index_topk"):
        config.num_mtp_layers, config.indexer_types = 1, ["full"]
        config.mtp_layer_types, config.mtp_mlp_layer_types = config.layer_types[:1], ["sparse"]
    elif config.model_type == "glm4_moe_lite":
        config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    predictor = MtpModel(host, 1)
    if config.model_type == "glm_moe_dsa":  # Its layers also return the positions that they chose.
        predictor.layers[0].mtp_block.register_forward_hook(lambda _, given, made: made[0])
    # Building it may start the shared embedding and head afresh.
    randomize(model)
    randomize(predictor.layers, seed=1)
    return model, predictor.eval()


def predict(predictor, states, tokens):
    """The MTP layer's states. Place i has the model's final state at i, and token i + 1."""
    if isinstance(predictor, PlainPredictor):
        return predictor(states, tokens)
    positions, made = torch.arange(1, tokens.shape[1] + 1).expand_as(tokens), []
    with predictor.layers[0].register_forward_hook(lambda *call: made.append(call[-1])):
        predictor(tokens, states, torch.ones_like(tokens), positions, None)  # Returns no states.
    return made[0]


def save_pair(folder, model, predictor, dtype=torch.float32):
    copy.deepcopy(model).to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if isinstance(predictor, PlainPredictor):
        added = predictor.published(model.config.num_hidden_layers)
    else:
        added = _as_deepseek_publishes(model, predictor)
    path = folder / "model.safetensors"
    tensors = load_file(path) | {name: t.detach().to(dtype) for name, t in added.items()}
    save_file({name: t.clone() for name, t in tensors.items()}, path, metadata={"format": "pt"})
    return folder


def _as_deepseek_publishes(model, predictor):
    """The layer follows the model's last, and has its own copies of the embedding and the head."""
    layer = {
        "embed_tokens.weight": model.get_input_embeddings().weight,
        "shared_head.head.weight": model.lm_head.weight,
    }
    for name, tensor in predictor.layers[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm.", "shared_head.norm.")
        if name.startswith("mlp.experts."):
            parts = ("gate", "up") if name.endswith("gate_up_proj") else ("down",)
            for expert, matrices in enumerate(tensor):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    layer[f"mlp.experts.{expert}.{part}_proj.weight"] = matrix
        else:
            layer[name] = tensor
    return {f"model.layers.{model.config.num_hidden_layers}.{n}": t for n, t in layer.items()}


def save_trained(folder, kind="deepseek-v3", dtype=torch.float32, steps=80):
    """After any prompt it writes letters, and its MTP layer guesses most of them, but not all."""
    model, predictor = tiny_pair(kind)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The same sums on any host, and faster at this size.
    try:
        _train(model, predictor, steps)
    finally:
        torch.set_num_threads(threads)
    return save_pair(folder, model, predictor, dtype)


def _train(model, predictor, steps):
    parameters = [*model.parameters(), *predictor.layers.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=0.01, fused=True)
    for tokens, successors, taught in zip(*_lessons(steps, rows=8, length=32), strict=True):
        states = model.model(tokens, use_cache=False).last_hidden_state
        guessed = predict(predictor, states[:, :-1], tokens[:, 1:])
        loss = cross_entropy(model.lm_head(states).mT, successors)
        loss += cross_entropy(model.lm_head(guessed).mT, taught[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def _lessons(steps, rows, length):
    """Texts [steps, rows, length], each token's successor, and what the MTP layer is taught.

    Texts go round the alphabet. After every third letter they skip one half the time, so that the
    context sways even a greedy choice, and after every fifth the MTP layer learns a wrong letter.
    Stray tokens prepare both for any prompt.
    """
    random = torch.Generator().manual_seed(0)
    letters = torch.tensor(byte_tokenizer().convert_tokens_to_ids(list(string.ascii_letters)))

    def below(limit, shape=(steps, rows)):
        return torch.randint(limit, shape, generator=random)

    places = below(len(letters), (VOCAB,))
    places[letters] = torch.arange(len(letters))
    lessons, successor = [], below(VOCAB)
    for _ in range(length):
        token = torch.where(below(8) == 0, below(VOCAB), successor)
        place = places[token]
        ahead = place + 1 + (place % 3 == 0) * below(2)
        successor, taught = letters[
            torch.stack([ahead, ahead + 7 * (place % 5 == 0)]) % len(letters)
        ]
        lessons.append(torch.stack([token, successor, taught]))
    return torch.stack(lessons, 3)
