"""GPT-2 in NumPy, split across the ranks of a group: by head, by hidden unit and by token."""

import copy
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from aiocoll.parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

DEFAULT_MODEL = "distilbert/distilgpt2"
# What this file computes. A configuration that asks for anything else is refused.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def find(source, file_name):
    """The path of one of a model's files. `source` is a folder, or a name on the hub."""
    if Path(source).is_dir():
        return str(Path(source, file_name))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(source, file_name)


def by_layer(named):
    """Splits a dict by layer, in an order that is the same everywhere. The embedding is first."""
    layers = {}
    for name in sorted(named, reverse=True):
        layers.setdefault(re.match(r"h\.\d+|\w+", name)[0], {})[name] = named[name]
    return layers


@dataclass
class Sequence:
    """What a rank keeps of one text: its heads' keys and values, and how to choose tokens."""

    model: "GPT2"  # The keys and values mean nothing to other weights.
    keys: np.ndarray  # [block, head, position, feature]
    values: np.ndarray
    temperature: float
    rng: np.random.Generator
    length: int = 0


class LayerNorm:
    def __init__(self, weight, bias, epsilon):
        self.weight, self.bias, self.epsilon = weight, bias, epsilon

    def __call__(self, x):
        x = x - x.sum(axis=-1, keepdims=True) / x.shape[-1]
        variance = (x * x).sum(axis=-1, keepdims=True) / x.shape[-1]
        return x / np.sqrt(variance + self.epsilon) * self.weight + self.bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def attend(qkv, keys, values, start):
    """Attention for new positions from `start` on, whose keys and values join the cache."""
    count, (heads, _, width) = len(qkv), keys.shape
    end = start + count
    query, key, value = qkv.reshape(count, 3, heads, width).transpose(1, 2, 0, 3)
    keys[:, start:end], values[:, start:end] = key, value
    scores = query @ keys[:, :end].swapaxes(1, 2) / math.sqrt(width)
    if count > 1:
        scores += np.triu(np.full((count, end), -np.inf, scores.dtype), start + 1)
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = odds @ values[:, :end] / odds.sum(axis=-1, keepdims=True)
    return mixed.swapaxes(0, 1).reshape(count, heads * width)


class Block:
    """Each half is a column layer and then a row layer, so it needs just one all_reduce."""

    def __init__(self, group, read, epsilon):
        def column(weight, bias):
            return ColumnParallelLinear.from_full(group, weight, bias, gather_output=False)

        def row(weight, bias):
            return RowParallelLinear.from_full(group, weight, bias, input_is_parallel=True)

        def by_rank(x):
            """From all queries, all keys and all values, to those of each rank's heads in turn."""
            return x.reshape(*x.shape[:-1], 3, group.size, -1).swapaxes(-3, -2).reshape(x.shape)

        self.attention_norm = LayerNorm(*read("ln_1"), epsilon)
        self.qkv = column(*map(by_rank, read("attn.c_attn")))
        self.attention_out = row(*read("attn.c_proj"))
        self.mlp_norm = LayerNorm(*read("ln_2"), epsilon)
        self.mlp_in = column(*read("mlp.c_fc"))
        self.mlp_out = row(*read("mlp.c_proj"))

    async def forward(self, x, index, spans):
        qkv = await self.qkv.forward(self.attention_norm(x))
        mixed = [attend(qkv[rows], s.keys[index], s.values[index], s.length) for s, rows in spans]
        x = x + await self.attention_out.forward(np.concatenate(mixed))
        return x + await self.mlp_out.forward(gelu(await self.mlp_in.forward(self.mlp_norm(x))))


class GPT2:
    def __init__(self, group, source=DEFAULT_MODEL):
        config = json.loads(Path(find(source, "config.json")).read_text())
        for key, value in ASSUMED.items():
            if config.get(key, value) != value:
                raise ValueError(f"{source} has {key} {config[key]!r}, but only {value!r} works")
        heads, depth = config["n_head"], config["n_layer"]
        if heads % group.size:
            raise ValueError(
                f"the {heads} heads of {source} do not divide among {group.size} ranks"
            )
        self.group, self.end_of_text = group, config["eos_token_id"]
        self.heads, self.head_width = heads // group.size, config["n_embd"] // heads
        self.epsilon, self.version = config["layer_norm_epsilon"], "base"
        self.shapes = {}  # Of the whole weights, by name.
        self.blocks = [None] * depth

        with safe_open(find(source, "model.safetensors"), "np") as file:
            prefix = "transformer." if "transformer.wte.weight" in set(file.keys()) else ""

            def tensor(name):
                whole = file.get_tensor(prefix + name).astype("float32", copy=False)
                self.shapes[name] = whole.shape
                return whole

            for layer in "wte", "wpe", *(f"h.{i}" for i in range(depth)), "ln_f":
                self.load(layer, tensor)

    def load(self, layer, tensor):
        """Copies this rank's share of a layer. `tensor(name)` gives a whole weight."""

        def read(part):
            return tensor(f"{part}.weight"), tensor(f"{part}.bias")

        if layer == "wte":
            self.embedding = VocabParallelEmbedding.from_full(self.group, tensor("wte.weight"))
            self.head = self.embedding.tied_output(gather_output=False)
        elif layer == "wpe":
            self.positions = tensor("wpe.weight")
        elif layer == "ln_f":
            self.final_norm = LayerNorm(*read("ln_f"), self.epsilon)
        else:
            block = Block(self.group, lambda part: read(f"{layer}.{part}"), self.epsilon)
            self.blocks[int(layer.removeprefix("h."))] = block

    def blank(self, version):
        """A model of this shape that has no weights, until each layer has been loaded."""
        other = copy.copy(self)
        other.version, other.blocks = version, [None] * len(self.blocks)
        other.embedding = other.head = other.positions = other.final_norm = None
        return other

    def new_sequence(self, capacity, temperature=0.0, seed=0):
        shape = (2, len(self.blocks), self.heads, capacity, self.head_width)
        return Sequence(self, *np.empty(shape, "float32"), temperature, np.random.default_rng(seed))

    async def feed(self, batch):
        """Extends each sequence of the (sequence, tokens) pairs. Returns its last features."""
        spans, positions = [], []
        for sequence, tokens in batch:
            spans.append((sequence, slice(len(positions), len(positions) + len(tokens))))
            positions += range(sequence.length, sequence.length + len(tokens))
        x = await self.embedding.forward(np.concatenate([tokens for _, tokens in batch]))
        x += self.positions[positions]
        for index, block in enumerate(self.blocks):
            x = await block.forward(x, index, spans)
        for sequence, tokens in batch:
            sequence.length += len(tokens)
        return x[[rows.stop - 1 for _, rows in spans]]

    async def choose(self, sequences, features):
        """Each sequence's next token. Ranks compare their best, so the logits never travel."""
        scores, held = (
            await self.head.forward(self.final_norm(features)),
            self.embedding.vocab_range,
        )
        for sequence, row in zip(sequences, scores, strict=True):
            if sequence.temperature:  # The largest, with Gumbel noise, is a draw from the softmax.
                noise = sequence.rng.gumbel(0, sequence.temperature, self.embedding.vocab_size)
                row += noise[held.start : held.stop]
        own = np.array([scores.max(axis=1), scores.argmax(axis=1) + held.start], "float64")
        best, tokens = (await self.group.all_gather(own)).swapaxes(0, 1)
        return tokens[best.argmax(axis=0), range(len(sequences))].astype(int).tolist()
