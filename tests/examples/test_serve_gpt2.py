"""The GPT-2 example, through HTTP on loopback, with the real distilgpt2."""

import contextlib
import http.client
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT
from support.distilgpt2 import download, python

SERVE = ROOT / "examples" / "serve_gpt2" / "serve.py"
NEEDED = ("aiohttp", "huggingface_hub", "safetensors", "tokenizers", "torch", "transformers")
DEADLINE = 60
TOKENS = 10
PROMPTS = [
    "The meaning of life is",
    "A",
    "日本語の文章と日本語の",  # Its characters take several tokens each.
    "It was the best of times, it was the worst of times. " * 11 + "It",  # Read in three steps.
    "This article is tagged with: Politics, World News\n\nThanks for reading!",
]
ENDLESS = {"prompt": "one two one two one two", "max_tokens": 1000}


@pytest.fixture(scope="module")
def folder():
    """The model's files, from the hub or its cache."""
    missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
    if missing and not os.environ.get("CI"):
        pytest.skip(f"needs {', '.join(missing)}")
    return download()


@pytest.fixture(scope="module")
def expected(folder):
    """The tokens and the text that transformers gives for each prompt."""
    source = """
import json, sys
from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast
folder, count, prompts = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
model = GPT2LMHeadModel.from_pretrained(folder)
tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
answers = []
for prompt in prompts:
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    tokens = model.generate(ids, do_sample=False, max_new_tokens=count)[0, ids.shape[1] :].tolist()
    answers.append([tokens, tokenizer.decode(tokens, skip_special_tokens=True)])
print(json.dumps(answers))
"""
    return json.loads(python(source, folder, TOKENS, *PROMPTS))


class Server:
    def __init__(self, process):
        self.process = process
        with ThreadPoolExecutor(1) as pool:
            try:
                banner = pool.submit(process.stdout.readline).result(DEADLINE)
            except TimeoutError:
                process.terminate()
                raise
        self.port = int(re.search(r"listening on http://127\.0\.0\.1:(\d+)", banner)[1])

    @contextlib.contextmanager
    def request(self, body, method="POST", path="/generate"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE)
        with contextlib.closing(connection):
            connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body))
            with connection.getresponse() as response:
                yield response

    def generate(self, prompt, **options):
        with self.request({"prompt": prompt, "max_tokens": TOKENS, **options}) as response:
            assert response.status == 200
            *lines, last = map(json.loads, response)
        tokens, text = [line["token"] for line in lines], last["completion"]
        assert "".join(line["text"] for line in lines).rstrip("\ufffd") == text.rstrip("\ufffd")
        assert {line["version"] for line in [*lines, last]} == {"base"}
        assert last["finish"] == ("stop" if tokens[-1] == 50256 else "length")
        return [tokens, text]

    def wait_for_requests(self, count):
        deadline = time.monotonic() + 5  # Too soon for an ENDLESS one to end by itself.
        while True:
            with self.request(b"", "GET", "/health") as response:
                if json.load(response)["requests"] == count:
                    return
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def pids(self):
        """Those of this server's ranks, in order."""
        ranks, unseen = {}, [self.process.pid]
        while unseen:
            process = Path("/proc", str(pid := int(unseen.pop())))
            if found := re.search(rb"\0AIOCOLL_RANK=(\d+)", (process / "environ").read_bytes()):
                ranks[int(found[1])] = pid
            else:
                unseen += " ".join(p.read_text() for p in process.glob("task/*/children")).split()
        return [ranks[rank] for rank in sorted(ranks)]


def command(ranks, *options):
    return [sys.executable, "-m", "aiocoll", "run", "-n", str(ranks), SERVE, "--port=0", *options]


@contextlib.contextmanager
def serving(ranks, *options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(ranks, *options), **pipes) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(folder):
    with serving(2) as server:  # By its name on the hub.
        yield server


def test_greedy_output_is_that_of_transformers(server, expected):
    assert server.generate(PROMPTS[3]) == expected[3]
    with ThreadPoolExecutor(10) as pool:  # More than fit in a batch.
        assert list(pool.map(server.generate, 2 * PROMPTS)) == 2 * expected


def assert_same_output(other, server, expected):
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(other.generate, PROMPTS)) == expected
    sampled = other.generate(PROMPTS[0], temperature=1, seed=7)
    assert sampled == server.generate(PROMPTS[0], temperature=1, seed=7) != expected[0]


@pytest.mark.thorough
def test_one_rank_gives_the_same_from_a_folder(server, folder, expected):
    with serving(1, "--model", folder) as alone:
        assert_same_output(alone, server, expected)


def test_clients_that_leave_or_err_disturb_no_other(server, expected):
    with server.request(ENDLESS) as staying:
        with server.request(ENDLESS) as leaving:
            assert json.loads(leaving.readline()) == json.loads(staying.readline())
            server.wait_for_requests(2)  # So both are streams, at the same time.
        server.wait_for_requests(1)
        for body, status, text in [
            (b"\xff{", 400, "JSON object"),
            (b"[" * 50_000, 400, "JSON object"),
            (b" " * 100_000, 413, "at most"),
            ({}, 400, "prompt must be a string"),
            ({"prompt": ""}, 400, "1 to 1023 tokens, not 0"),
            ({"prompt": " a" * 1024}, 400, "not 1024"),
            ({"prompt": "\ud800"}, 400, "surrogate"),
            ({"prompt": "a", "max_tokens": 1024}, 400, "max_tokens must be an integer from 1 to"),
            ({"prompt": "a", "max_tokens": True}, 400, "max_tokens"),
            ({"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
            ({"prompt": "a", "seed": -1}, 400, "seed"),
            ({"prompt": "a", "top_k": 1}, 400, "unknown fields: ['top_k']"),
        ]:
            with server.request(body) as response:
                assert response.status == status
                assert text in json.load(response)["error"]
        assert server.generate(PROMPTS[0]) == expected[0]
        assert all("token" in json.loads(staying.readline()) for _ in range(2 * TOKENS))
    server.wait_for_requests(0)


def test_idle_ranks_sleep(server):
    def ticks(pid):
        return sum(
            map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13])
        )

    server.generate("A", max_tokens=1)
    pids = server.pids()
    before = list(map(ticks, pids))
    time.sleep(0.5)
    assert len(pids) == 2
    assert all(ticks(pid) - start < 10 for pid, start in zip(pids, before, strict=True))  # Of 50.


def assert_each_client_is_told(server, fault, error):
    with server.request(ENDLESS) as first, server.request(ENDLESS) as second:
        os.kill(server.pids()[1], fault)
        for response in first, second:
            *_, last = map(json.loads, response)
            assert re.match(f"({error}): .*rank 1", last["error"])


def test_three_ranks_give_the_same_until_one_is_stopped(server, folder, expected):
    with serving(3, "--model", folder, "--timeout=3") as three:
        assert_same_output(three, server, expected)
        stopped = three.pids()[1]
        try:
            # Rank 2 may be the first to time out, and then rank 0 hears it from there.
            assert_each_client_is_told(three, signal.SIGSTOP, "OperationTimeout|PeerFailedError")
        finally:
            with contextlib.suppress(ProcessLookupError):  # The launcher may have been first.
                os.kill(stopped, signal.SIGKILL)
        assert three.process.wait(DEADLINE) != 0


def test_a_killed_rank_is_an_error_too(server):
    """It ends the server that the tests above share, so it stays last."""
    assert_each_client_is_told(server, signal.SIGKILL, "PeerFailedError")
    assert server.process.wait(DEADLINE) != 0
