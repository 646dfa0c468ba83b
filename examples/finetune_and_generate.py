"""Fine-tune a pretrained language model with its weights in host memory, and then generate text.

The weights, the gradients, the optimizer's state and the key-value cache all stay in host memory,
and the layers come to the device in turn. The unmarked program gives the same losses and text.

    python examples/finetune_and_generate.py [NAME OR FOLDER]

It needs the extra `models`. The default model is a download of 270 MB. Another must be a Llama with
tied embeddings in one safetensors file, and the chat format of SmolLM2.
"""

import argparse
import functools
import json
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import placement

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "config.json", "tokenizer.json", "model.safetensors"
PROMPT = "<|im_start|>user\nWhere does a penguin live?<|im_end|>\n<|im_start|>assistant\n"
ANSWER = "This one lives in host memory, and visits the device.<|im_end|>"
# Our name for each weight of a layer, and its name in the file.
WEIGHTS = {
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


class Config(NamedTuple):
    head: int
    rope_theta: float
    epsilon: float
    end: int


class Marks(NamedTuple):
    """All that the model uses of `placement`, so that it can also run without."""

    jit: Callable
    on_device: Callable
    on_host: Callable
    to_host: Callable


def no_mark(fun, **_):
    return fun


MARKED = Marks(placement.jit, placement.on_device, placement.on_host, placement.to_host)
UNMARKED = Marks(jax.jit, no_mark, no_mark, jax.device_put)


def folder_of(model):
    """`model` if it is a folder, and else the folder that it is downloaded to."""
    if pathlib.Path(model).is_dir():
        return pathlib.Path(model)
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(model, name) for name in FILES]
    return pathlib.Path(paths[0]).parent


def read_config(folder):
    """The configuration, and the number of layers."""
    given = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    is_plain = given.get("tie_word_embeddings") and not given.get("rope_scaling")
    if given.get("model_type") != "llama" or not is_plain:
        raise SystemExit(f"{folder} is not a Llama with tied embeddings and unscaled positions.")
    head = given["hidden_size"] // given["num_attention_heads"]
    config = Config(head, given["rope_theta"], given["rms_norm_eps"], given["eos_token_id"])
    return config, given["num_hidden_layers"]


def load(marks, folder, depth):
    """The stacks of the layers, and the weights that stay frozen. NumPy reads and stacks them."""
    from safetensors import safe_open

    with safe_open(folder / "model.safetensors", framework="numpy") as file:

        def read(name):
            return file.get_tensor(f"model.{name}.weight").astype(np.float32)

        def stack(name):
            return marks.to_host(np.stack([read(f"layers.{i}.{name}") for i in range(depth)]))

        layers = {ours: stack(theirs) for ours, theirs in WEIGHTS.items()}
        return layers, marks.to_host({"embedding": read("embed_tokens"), "norm": read("norm")})


def normalized(config, x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.epsilon) * scale


def rotated(config, x, positions):
    """Rotary position embeddings. The two halves of a head are the two coordinates."""
    half = config.head // 2
    angles = positions[:, None, None] * config.rope_theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def layer(config, x, w, cache=None, start=0):
    """One layer on the tokens from position `start` on. Returns its output and the new cache."""
    positions = start + jnp.arange(len(x))
    h = normalized(config, x, w["attention_norm"])
    q, k, v = ((h @ w[name].T).reshape(len(x), -1, config.head) for name in "qkv")
    q, k = rotated(config, q, positions), rotated(config, k, positions)
    if cache is not None:
        k = jax.lax.dynamic_update_slice_in_dim(cache[0], k, start, axis=0)
        v = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, axis=0)
        cache = k, v
    is_visible = jnp.arange(len(k)) <= positions[:, None]
    attended = jax.nn.dot_product_attention(q, k, v, mask=is_visible[None])
    x += attended.reshape(x.shape) @ w["o"].T
    h = normalized(config, x, w["mlp_norm"])
    return x + (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T, cache


def embed(table, tokens):
    return table[tokens]


def scores(config, frozen, x):
    return normalized(config, x, frozen["norm"]) @ frozen["embedding"].T


def loss(marks, config, layers, frozen, tokens, answer_start):
    """The mean cross-entropy of the tokens from `answer_start` on."""
    x = marks.on_device(embed)(frozen["embedding"], tokens[:-1])
    x, _ = jax.lax.scan(
        jax.checkpoint(marks.on_device(functools.partial(layer, config))), x, layers
    )
    logits = marks.on_device(functools.partial(scores, config))(frozen, x[answer_start - 1 :])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[answer_start:]).mean()


def update(layers, state, grads):
    updates, state = optimizer.update(grads, state, layers)
    return optax.apply_updates(layers, updates), state


def make_step(marks, config, answer_start):
    def step(layers, state, frozen, tokens):
        value, grads = jax.value_and_grad(loss, 2)(
            marks, config, layers, frozen, tokens, answer_start
        )
        return *marks.on_host(update, outputs="host")(layers, state, grads), value

    return marks.jit(step, donate_argnums=(0, 1))


def make_predict(marks, config):
    """A function that reads some more tokens into the cache, and picks the next one."""

    def predict(cache, layers, frozen, tokens, start):
        def cached_layer(x, stored):
            return layer(config, x, *stored, start)

        x = marks.on_device(embed)(frozen["embedding"], tokens)
        one_layer = marks.on_device(cached_layer, outputs=("device", "host"))
        x, cache = jax.lax.scan(one_layer, x, (layers, cache))
        return cache, marks.on_device(functools.partial(scores, config))(frozen, x[-1]).argmax()

    return marks.jit(predict, donate_argnums=0)


def empty_cache(marks, config, layers, length):
    depth, width, _ = layers["k"].shape
    shape = depth, length, width // config.head, config.head
    return marks.to_host((np.zeros(shape, np.float32), np.zeros(shape, np.float32)))


def generate(marks, config, predict, layers, frozen, prompt, most):
    cache = empty_cache(marks, config, layers, len(prompt) + most)
    tokens, read = list(prompt), 0
    while len(tokens) < len(prompt) + most:
        cache, token = predict(cache, layers, frozen, np.int32(tokens[read:]), read)
        if token == config.end:
            break
        read = len(tokens)
        tokens.append(int(token))
    return tokens[len(prompt) :]


def run(marks, folder, options):
    """The model's answer, the losses of fine-tuning, and its answer after that."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt, answer = (tokenizer.encode(text).ids for text in (PROMPT, ANSWER))
    config, depth = read_config(folder)
    layers, frozen = load(marks, folder, options.layers or depth)
    predict = make_predict(marks, config)

    def reply(layers):
        tokens = generate(marks, config, predict, layers, frozen, prompt, options.tokens)
        return tokenizer.decode(tokens)

    before = reply(layers)
    step = make_step(marks, config, len(prompt))
    state = marks.jit(marks.on_host(optimizer.init, outputs="host"))(layers)
    losses = []
    for _ in range(options.steps):
        layers, state, value = step(layers, state, frozen, np.int32(prompt + answer))
        losses.append(float(value))
    memories = {leaf.sharding.memory_kind for leaf in jax.tree.leaves((layers, state, frozen))}
    return before, losses, reply(layers), memories


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=5, help="how many steps of fine-tuning")
    parser.add_argument("--tokens", type=int, default=16, help="the most tokens in an answer")
    parser.add_argument("--layers", type=int, help="use only the first layers, for a quick check")
    options = parser.parse_args()
    folder = folder_of(options.model)
    # So that the two programs round alike on an accelerator too.
    with jax.default_matmul_precision("highest"):
        before, losses, after, memories = run(MARKED, folder, options)
        print(f"before: {before!r}")
        print("losses:", *(f"{value:.3f}" for value in losses))
        print(f"after:  {after!r}")
        wanted_before, wanted_losses, wanted_after, _ = run(UNMARKED, folder, options)
    assert memories == {"pinned_host"}
    assert (before, after) == (wanted_before, wanted_after)
    np.testing.assert_allclose(losses, wanted_losses, rtol=0.01, atol=1e-3)
    print("The unmarked program gives the same losses and text.")


def programs():
    """The two programs for a small model of zeros, which needs no download."""
    config = Config(head=64, rope_theta=1e4, epsilon=1e-5, end=0)
    shapes = dict.fromkeys(WEIGHTS, (128, 128)) | {"attention_norm": (128,), "mlp_norm": (128,)}
    layers = placement.to_host({name: jnp.zeros((3, *shape)) for name, shape in shapes.items()})
    frozen = placement.to_host({"embedding": jnp.zeros((256, 128)), "norm": jnp.zeros(128)})
    state = placement.on_host(optimizer.init, outputs="host")(layers)
    cache, tokens = empty_cache(MARKED, config, layers, 16), np.arange(9, dtype=np.int32)
    return [
        (make_step(MARKED, config, 4), (layers, state, frozen, tokens)),
        (make_predict(MARKED, config), (cache, layers, frozen, tokens, 0)),
    ]


if __name__ == "__main__":
    main()
