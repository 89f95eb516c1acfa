"""Fine-tunes GPT-2 with torch, and pushes its weights to a running server every few steps.

    pip install . -r examples/serve_gpt2/requirements.txt torch transformers
    export AIOCOLL_SECRET=$(openssl rand -hex 32)
    aiocoll run -n 2 examples/serve_gpt2/serve.py --trainer 127.0.0.1:29600 &
    aiocoll run -n 2 examples/serve_gpt2/train.py --listen 127.0.0.1:29600

Either may start first. Training goes on while there is no server. docs/serving.md has the options.
"""

import argparse
import contextlib
import math
import secrets
import shutil
import sys
import time
from pathlib import Path

import torch
import transformers
from model import DEFAULT_MODEL, find
from tokenizers import Tokenizer
from updates import Publisher, summary

import aiocoll

BATCH_SIZE = 2  # For each rank.
WINDOW = 32  # Tokens.


def read_tokens(options):
    tokenizer = Tokenizer.from_file(find(options.model, "tokenizer.json"))
    tokens = tokenizer.encode(options.text.read_text(encoding="utf-8")).ids
    if len(tokens) < WINDOW:
        sys.exit(f"{options.text} has {len(tokens)} tokens, but training needs {WINDOW}")
    return torch.tensor(tokens)


async def train_step(world, model, optimizer, windows):
    batch = windows[torch.randint(len(windows), [BATCH_SIZE])]
    logits = model(batch[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    loss, _ = await world.all_reduce((loss.item(), [p.grad for p in model.parameters()]), "avg")
    # A run that diverges ends here, before the server can get its weights.
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    return loss


async def publish(publisher, model, version, options):
    if not await publisher.has_server():
        print(f"no server for {version}", flush=True)
        return
    if options.save:
        model.save_pretrained(folder := options.save / version)
        shutil.copyfile(find(options.model, "tokenizer.json"), folder / "tokenizer.json")
    print(f"pushing {version}", flush=True)
    began = time.perf_counter()
    try:
        await publisher.push(version, model.transformer.state_dict())
    except aiocoll.CommunicationError as error:
        print(f"could not push {version}: {summary(error)}", flush=True)
    else:
        print(f"pushed {version} in {time.perf_counter() - began:.3f} s", flush=True)


async def main(world, options):
    async with contextlib.AsyncExitStack() as stack:
        publisher = None
        if alone := await world.new_group([0]):
            publisher = Publisher(alone, options.listen, options.timeout)
            stack.push_async_callback(publisher.aclose)
            print(f"listening at {publisher.listener.address}", flush=True)

        transformers.logging.disable_progress_bar()
        model = transformers.GPT2LMHeadModel.from_pretrained(options.model).float().train()
        optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, fused=True)
        windows = read_tokens(options).unfold(0, WINDOW, 1)
        torch.seed()  # Each rank draws its own batches.
        run = secrets.token_hex(4)  # After a restart, the same step has other weights.

        for step in range(1, options.steps + 1):
            loss = await train_step(world, model, optimizer, windows)
            if publisher:
                print(f"step {step}: loss {loss:.3f}", flush=True)
                if step % options.push_every == 0 or step == options.steps:
                    await publish(publisher, model, f"{run}-{step}", options)


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, not {text}")
        return value

    return number


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, text = parser.add_argument, Path(__file__).with_name("lighthouse.txt")
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    add("--text", type=Path, default=text, help="the file to learn from")
    add("--listen", default="127.0.0.1:29600", metavar="HOST:PORT", help="for the server")
    add("--steps", type=positive(int), default=60, help="how long to train")
    add("--push-every", type=positive(int), default=5, metavar="STEPS", help="and after the last")
    add("--learning-rate", type=positive(float), default=1e-4, help="AdamW's")
    add("--timeout", type=positive(float), default=60, help="seconds to wait for the server")
    add("--save", type=Path, metavar="FOLDER", help="keeps each version that it pushes")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_options()
    try:
        aiocoll.run(lambda world: main(world, options))
    except KeyboardInterrupt:
        sys.exit(130)
