"""An HTTP server on rank 0, in front of a GPT-2 that is split across the ranks.

    pip install . -r examples/serve_gpt2/requirements.txt
    aiocoll run -n 2 examples/serve_gpt2/serve.py
    curl -N http://127.0.0.1:8000/generate -d '{"prompt": "The meaning of life is"}'

With `--trainer`, it takes new weights from train.py while it serves. docs/serving.md describes
that, and requests and answers.
"""

import argparse
import asyncio
import contextlib
import json
import math
import secrets
import sys

from aiohttp import web
from model import DEFAULT_MODEL, GPT2, find
from scheduler import Scheduler, Shard, Unavailable, follow
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from updates import subscribe

import aiocoll

MAX_BODY_BYTES = 64 * 1024
DEFAULT_TOKENS = 32
SECONDS_TO_STOP = 1.0  # Within the time that a failed job gives its other ranks.


def number(body, key, default, kinds, lowest, highest):
    value = body.get(key, default)
    if type(value) not in kinds or not lowest <= value <= highest:
        kind = "a number" if float in kinds else "an integer"
        raise ValueError(f"{key} must be {kind} from {lowest} to {highest}")
    return value


def error_response(status, error):
    return web.json_response({"error": str(error)}, status=status)


class Api:
    def __init__(self, scheduler, tokenizer):
        self.scheduler, self.tokenizer = scheduler, tokenizer

    @property
    def model(self):
        return self.scheduler.shard.model

    def parse(self, data):
        """The arguments of `Scheduler.generate`. Whatever could fail on a rank is refused here."""
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            raise ValueError('the body must be a JSON object, such as {"prompt": "Hello"}')
        if unknown := body.keys() - {"prompt", "max_tokens", "temperature", "seed"}:
            raise ValueError(f"unknown fields: {sorted(unknown)}")
        if not isinstance(text := body.get("prompt"), str):
            raise ValueError("prompt must be a string")
        text.encode()  # JSON allows half a surrogate pair, for which this raises a ValueError.
        prompt, context = self.tokenizer.encode(text).ids, len(self.model.positions)
        if not 0 < len(prompt) < context:
            raise ValueError(f"prompt must have 1 to {context - 1} tokens, not {len(prompt)}")
        if max(prompt) >= self.model.embedding.vocab_size:
            raise ValueError("prompt has a token that the model does not know")
        room = context - len(prompt)
        return (
            prompt,
            number(body, "max_tokens", min(DEFAULT_TOKENS, room), [int], 1, room),
            number(body, "temperature", 0, [int, float], 0, 100),
            number(body, "seed", secrets.randbits(64), [int], 0, 2**64 - 1),
        )

    async def generate(self, request):
        try:
            arguments = await asyncio.to_thread(self.parse, await request.read())
        except ValueError as error:
            return error_response(400, error)
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, f"the body may have at most {MAX_BODY_BYTES} bytes")

        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})

        async def write(line):
            await response.prepare(request)  # Not before, so that an early failure has its status.
            await response.write(json.dumps(line).encode() + b"\n")

        with contextlib.suppress(ConnectionError):
            try:
                async with contextlib.aclosing(self.scheduler.generate(*arguments)) as tokens:
                    await self.stream(tokens, write)
            except Unavailable as error:
                if not response.prepared:
                    return error_response(503, error)
                await write({"error": str(error)})
        return response

    async def stream(self, tokens, write):
        decoder, seen = DecodeStream(skip_special_tokens=True), []
        async for token, version in tokens:
            seen.append(token)
            # A token may end within a character, which then comes with a later one.
            text = decoder.step(self.tokenizer, token) or ""
            await write({"token": token, "text": text, "version": version})
        finish = "stop" if seen[-1] == self.model.end_of_text else "length"
        completion = self.tokenizer.decode(seen)
        await write({"finish": finish, "completion": completion, "version": version})

    async def health(self, _request):
        if self.scheduler.failure:
            return error_response(503, self.scheduler.failure)
        state = {"ranks": self.model.group.size, "requests": len(self.scheduler.requests)}
        return web.json_response(state | {"version": self.scheduler.version})


async def serve(scheduler, options):
    api = Api(scheduler, Tokenizer.from_file(find(options.model, "tokenizer.json")))
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.post("/generate", api.generate), web.get("/health", api.health)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=SECONDS_TO_STOP)
    await runner.setup()
    try:
        await web.TCPSite(runner, options.host, options.port).start()
        host, port = runner.addresses[0][:2]
        host = f"[{host}]" if ":" in host else host
        print(f"ranks: {scheduler.group.size}, listening on http://{host}:{port}", flush=True)
        await scheduler.run()
    finally:
        await runner.cleanup()


async def main(world, options):
    shard = Shard(GPT2(world, options.model))
    await world.barrier(timeout=math.inf)  # A download may take any time.
    scheduler = Scheduler(shard) if world.rank == 0 else None
    jobs = []
    if options.trainer:
        # A group of its own, so that its collectives need no order with those of the model.
        jobs.append(subscribe(await world.split(0), options.trainer, shard, scheduler))
    jobs.append(serve(scheduler, options) if scheduler else follow(shard))
    tasks = list(map(asyncio.create_task, jobs))
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    parser.add_argument("--timeout", type=float, default=30, help="seconds to wait for a rank")
    parser.add_argument("--trainer", metavar="HOST:PORT", help="where train.py listens")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_options()
    try:
        aiocoll.run(lambda world: main(world, options), timeout=options.timeout)
    except KeyboardInterrupt:
        sys.exit(130)
