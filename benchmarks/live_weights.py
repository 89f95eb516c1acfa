"""The time of a push from the GPT-2 example's trainer to its server, on two hosts. Needs root.

    python benchmarks/live_weights.py [--gigabits 1] [--clients 1]

The hosts are namespaces, each with 2 ranks, and this Python needs what train.py does. A push is
timed by the trainer, until the server says that new requests get the new weights. The wire time is
the weights' bits over the link's rate, with nothing for the headers of TCP, IP and Ethernet.
"""

import argparse
import math
import statistics
import sys
from pathlib import Path

from safetensors import safe_open

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / "examples" / "serve_gpt2")]
from model import DEFAULT_MODEL, find  # noqa: E402
from support.hosts import Hosts  # noqa: E402
from support.live_gpt2 import start_client, start_server, start_trainer, until  # noqa: E402

TARGET = 1.2


def bytes_of_weights(folder):
    """As float32. Older files also hold the masks of attention, which are not pushed."""
    with safe_open(folder / "model.safetensors", "np") as file:
        names = set(file.keys())
        masks = {name for name in names if name.endswith((".attn.bias", ".attn.masked_bias"))}
        return sum(4 * math.prod(file.get_slice(name).get_shape()) for name in names - masks)


def main(options):
    for name in "model.safetensors", "tokenizer.json", "config.json":  # The hosts reach no hub.
        folder = Path(find(options.model, name)).parent.absolute()
    size = bytes_of_weights(folder)
    wire = 8 * size / (options.gigabits * 1e9)
    with Hosts(2) as hosts:
        hosts.limit_rate(f"{options.gigabits}gbit")
        server = start_server(hosts, folder)
        trainer = start_trainer(hosts, folder, "--push-every=1", "--steps=1000000")
        clients = [start_client(hosts, "The keeper", 16) for _ in range(options.clients)]
        jobs, before = [server, trainer, *clients], server.bytes_received()
        for count in range(options.pushes):
            pushes = until(lambda n=count: trainer.find(r"^pushed \S+ in (\S+)")[n:], *jobs)
            print(f"push {count + 1}: {pushes[0]} s", flush=True)
        seconds = list(map(float, trainer.find(r"^pushed \S+ in (\S+)")))
        copies = (server.bytes_received() - before) / size / len(seconds)
        answers = sum(len(client.answers()) for client in clients)
    ratios = [each / wire for each in seconds]
    print(f"{size / 1e6:.0f} MB, whose wire time is {wire:.2f} s")
    print(f"{copies:.2f} copies crossed for each push, while clients got {answers} answers")
    print(
        f"a push takes {statistics.median(seconds):.2f} s: {statistics.median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}), against a target of {TARGET}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gigabits", type=float, default=1, help="a second")
    parser.add_argument("--clients", type=int, default=1, help="that keep the server busy")
    parser.add_argument("--pushes", type=int, default=5)
    main(parser.parse_args())
