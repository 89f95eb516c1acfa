"""The GPT-2 server takes weights from a trainer on another host, while either is killed."""

import importlib.util
import json
import os
import random
import signal
import subprocess

import pytest
from support.distilgpt2 import download, python
from support.hosts import Hosts, can_make_hosts
from support.live_gpt2 import TRAINER_HOST, start_client, start_server, start_trainer, until

NEEDED = ("aiohttp", "safetensors", "tokenizers", "torch", "transformers")
# By their numbers of tokens. The last is read in two steps.
PROMPTS = {"The keeper": 12, "A lamp": 150, "It was the best of times. " * 3: 60}
ENDLESS = "--steps=1000000"

# Its weights are so large that a little training changes what it says.
MAKE_MODEL = """
import json, sys
import numpy as np, safetensors.numpy, tokenizers
folder, width = sys.argv[1], int(sys.argv[2])
config = dict(model_type="gpt2", vocab_size=257, bos_token_id=256, eos_token_id=256, n_head=4)
config |= dict(n_layer=2, n_embd=width, n_positions=256, layer_norm_epsilon=1e-5)
json.dump(config, open(f"{folder}/config.json", "w"))

rng = np.random.default_rng(0)
weights = {"wte.weight": rng.normal(0, 0.1, (257, width))}
weights["wpe.weight"] = rng.normal(0, 1, (256, width))
weights |= {"ln_f.weight": np.ones(width), "ln_f.bias": np.zeros(width)}
layers = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
for block in "h.0", "h.1":
    for name in "ln_1", "ln_2":
        weights |= {f"{block}.{name}.weight": np.ones(width)}
        weights |= {f"{block}.{name}.bias": np.zeros(width)}
    for name, (rows, columns) in layers.items():
        weights[f"{block}.{name}.weight"] = rng.normal(0, 0.1, (rows * width, columns * width))
        weights[f"{block}.{name}.bias"] = np.zeros(columns * width)
weights = {name: array.astype("float32") for name, array in weights.items()}
safetensors.numpy.save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})

alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + ["<|endoftext|>"]
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = tokenizers.decoders.ByteLevel()
tokenizer.save(f"{folder}/tokenizer.json")
"""
# For each answer, the most by which transformers prefers another token to one that was chosen.
JUDGE = """
import json, sys
import torch
from tokenizers import Tokenizer
from transformers import GPT2LMHeadModel
torch.set_num_threads(1)
margins, loaded = [], None
for folder, prompt, tokens in json.load(sys.stdin):
    if folder != loaded:
        model, loaded = GPT2LMHeadModel.from_pretrained(folder), folder
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    with torch.no_grad():
        text = torch.tensor([tokenizer.encode(prompt).ids + list(tokens[:-1])])
        logits = model(text).logits[0, -len(tokens) :]
    margins.append((logits.amax(1) - logits[range(len(tokens)), tokens]).max().item())
print(json.dumps(margins))
"""
ROUNDING = 1e-3


@pytest.fixture
def hosts():
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    if not can_make_hosts():
        pytest.skip("needs root and iproute2")
    with Hosts(2) as hosts:
        yield hosts


def make_model(hosts, width=160):
    (folder := hosts.folder / f"model{width}").mkdir()
    python(MAKE_MODEL, folder, width)
    return folder


def version_of(answer):
    (version,) = {line["version"] for line in answer["lines"]}
    return version


def assert_greedy(answers, base, saved):
    """Each answer is what transformers makes of the weights that its version names."""
    cases = {
        (
            str(base if version_of(answer) == "base" else saved / version_of(answer)),
            answer["prompt"],
            tuple(line["token"] for line in answer["lines"][:-1]),
        )
        for answer in answers
    }
    margins = json.loads(python(JUDGE, given=json.dumps(sorted(cases))))
    assert [case for case, m in zip(sorted(cases), margins, strict=True) if m > ROUNDING] == []
    # Otherwise the wrong weights would pass too.
    assert len({case[1:] for case in cases}) > len({case[1] for case in cases})


class Deployment:
    """A server with its clients, and a trainer."""

    def __init__(self, hosts, model):
        self.hosts, self.model, self.saved = hosts, model, hosts.folder / "saved"
        self.size = (model / "model.safetensors").stat().st_size
        self.all_clients = []
        self.start_trainer()
        self.start_server()

    def start_trainer(self):
        options = [ENDLESS, "--push-every=2", "--learning-rate=3e-4", "--save", self.saved]
        self.trainer = start_trainer(self.hosts, self.model, *options)

    def start_server(self):
        self.server = start_server(self.hosts, self.model)
        self.clients = [start_client(self.hosts, *each) for each in PROMPTS.items()]
        self.all_clients += self.clients

    def until(self, condition):
        """A client ends at its first failure, so this also shows that no request has failed."""
        return until(condition, self.server, self.trainer, *self.clients)

    def wait_until_current(self):
        """Until the running server has answered with weights from the running trainer."""

        def is_current():
            served = set(map(version_of, self.clients[0].answers()))
            return served.intersection(self.trainer.find(r"^pushed (\S+)"))

        self.until(is_current)

    def has_two_versions_at_once(self):
        short, long, _ = (client.answers() for client in self.clients)
        return any(
            old["first"] < new["first"] < new["last"] < old["last"]
            and version_of(old) != version_of(new)
            for old in long
            for new in short
        )

    def kill_in_a_push(self, victim, fraction):
        """Restarts it too. Gives the version that was cut short, or None if the kill was late."""
        before = self.server.bytes_received()  # Always from before the push, so a cut is certain.
        count = len(self.trainer.find("^pushing"))

        def next_push():
            nonlocal before
            received = self.server.bytes_received()
            if not (begun := self.trainer.find(r"^pushing (\S+)")[count:]):
                before = received
            return begun

        version, *_ = self.until(next_push)
        self.until(lambda: self.server.bytes_received() - before > fraction * self.size)
        assert all(client.is_running() for client in self.clients)
        if victim == "server":
            self.server.kill()
            for client in self.clients:
                client.kill()
            self.until_trainer_goes_on()
            self.start_server()
        else:
            self.trainer.kill()
            self.until_server_goes_on()
        is_cut = self.server.bytes_received() - before < self.size
        if victim == "trainer":
            self.start_trainer()
        return version if is_cut else None

    def until_server_goes_on(self):
        count = len(self.clients[0].answers())
        until(lambda: len(self.clients[0].answers()) > count + 1, self.server, *self.clients)

    def until_trainer_goes_on(self):
        count = len(self.trainer.find("^no server"))
        until(lambda: len(self.trainer.find("^no server")) > count, self.trainer)


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.thorough)])
def test_either_job_may_be_killed_in_a_push(hosts, kills):
    hosts.limit_rate("30mbit")  # A push takes most of a second,
    small_buffers = "echo 4096 16384 131072 > /proc/sys/net/ipv4/tcp_wmem"  # and dies with its job.
    subprocess.run([*hosts.enter(TRAINER_HOST), "sh", "-c", small_buffers], check=True, timeout=30)
    jobs, rng, cut_short = Deployment(hosts, make_model(hosts)), random.Random(kills), []

    for _ in range(3 * kills):
        jobs.wait_until_current()
        if len(cut_short) == kills:
            break
        victim = ("server", "trainer")[len(cut_short) % 2]
        if version := jobs.kill_in_a_push(victim, rng.uniform(0.05, 0.7)):
            cut_short.append(version)
    assert len(cut_short) == kills
    jobs.until(jobs.has_two_versions_at_once)
    assert all(client.is_running() for client in jobs.clients)
    for job in [*jobs.clients, jobs.server, jobs.trainer]:
        job.kill()

    answers = [answer for client in jobs.all_clients for answer in client.answers()]
    versions = set(map(version_of, answers))
    print(f"{len(answers)} answers from {len(versions)} versions")
    assert versions.isdisjoint(cut_short)
    assert_greedy(answers, jobs.model, jobs.saved)


@pytest.mark.thorough
def test_a_server_that_is_wrong_or_stopped_holds_up_no_training(hosts):
    model = make_model(hosts)
    trainer = start_trainer(hosts, model, ENDLESS, "--push-every=2", "--timeout=3")
    for other, environment, complaint in [
        (model, {"AIOCOLL_SECRET": "another secret"}, "^no trainer: .*secret"),
        (make_model(hosts, width=64), {}, "^no trainer: MismatchError"),
    ]:
        server = start_server(hosts, other, **environment)
        client = start_client(hosts, "The keeper", 5)
        until(lambda s=server, c=complaint: len(s.find(c)) > 1, server, trainer, client)
        assert set(map(version_of, until(client.answers, client))) == {"base"}
        client.kill()
        server.kill()

    server = start_server(hosts, model)
    until(lambda: trainer.find("^pushed"), server, trainer)
    for rank in server.ranks:
        os.kill(rank.pid, signal.SIGSTOP)
    until(lambda: trainer.find(r"OperationTimeout.*\nstep"), trainer)
    count = len(trainer.find("^pushed"))
    for rank in server.ranks:
        os.kill(rank.pid, signal.SIGCONT)
    until(lambda: len(trainer.find("^pushed")) > count, server, trainer)


@pytest.mark.thorough
def test_distilgpt2_answers_with_the_last_push(hosts):
    distilgpt2 = download()
    server = start_server(hosts, distilgpt2)
    client = start_client(hosts, "The keeper of the lighthouse", 10)
    until(client.answers, server, client)
    saved = hosts.folder / "saved"
    trainer = start_trainer(hosts, distilgpt2, "--steps=4", "--push-every=2", "--save", saved)
    assert [rank.returncode for rank in hosts.finish(*trainer.ranks, deadline=300)] == [0, 0]
    (last,) = trainer.find(r"^pushed (\S+-4) ")

    count = len(client.answers()) + 1  # One may have begun before the push.
    assert version_of(until(lambda: client.answers()[count:], server, client)[0]) == last
    client.kill()
    assert_greedy(client.answers(), distilgpt2, saved)
