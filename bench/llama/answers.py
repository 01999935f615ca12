"""Whether llama-server and llama-cpp-python answer rightly with bandattn inside.

Each prompt begins with a password of its own and ends by asking for it, so a request that read
another's keys, or lost its own, gives the wrong word.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import Any

from .programs import BIN, MODEL, SOURCE, check_log, command, launch, run

PASSWORDS = ["walrus", "pumpkin", "violin", "glacier", "lantern", "cactus", "saddle", "comet"]
SLOTS = 4  # fewer than the requests, so that later ones get the cells that earlier ones freed

_CLIENT = """
import sys
from llama_cpp import Llama
model = Llama(sys.argv[1], n_threads=int(sys.argv[2]), flash_attn=True, verbose=False)
print(model(sys.argv[3], max_tokens=4, temperature=0)["choices"][0]["text"])
"""


def password_prompt(n: int) -> str:
    filler = "The grass is green, and the sky is blue. " * (5 + 4 * n)
    return (
        f'The password is "{PASSWORDS[n]}". Remember it: the password is "{PASSWORDS[n]}".\n'
        f'{filler}\nWhat is the password? The password is "'
    )


def request(port: int, path: str, body: object = None) -> Any:
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        return json.load(connection.getresponse())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return int(unused.getsockname()[1])


def _is_up(port: int) -> bool:
    with suppress(ConnectionError):
        return bool(request(port, "/health").get("status") == "ok")
    return False


@contextmanager
def _server(args: Namespace, ours: bool) -> Iterator[int]:
    """Yields its port. It is ended as Ctrl-C would end it, and must then exit cleanly."""
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", port, "-np", SLOTS, "--kv-unified", "-c", 2048]
    options += ["-fa", "on", "-ctk", args.cache, "-ctv", args.cache, "--offline"]
    words = launch(command("llama-server", args.threads, *options), ours)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(words, stdout=log, stderr=log, process_group=0)
        try:
            while server.poll() is None and not _is_up(port):
                time.sleep(0.2)
            yield port
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGINT)
            status = server.wait()
            log.seek(0)
            check_log(log.read(), status, ours)


def _answers(args: Namespace, ours: bool) -> list[str]:
    bodies = [
        {"prompt": password_prompt(n), "n_predict": 8, "temperature": 0}
        for n in range(len(PASSWORDS))
    ]
    with _server(args, ours) as port, ThreadPoolExecutor(len(bodies)) as pool:
        replies = pool.map(lambda body: request(port, "/completion", body), bodies)
        return [reply["content"].partition('"')[0] for reply in replies]


def check_server(args: Namespace) -> Iterator[str]:
    for side, ours in ("stock", False), ("bandattn", True):
        answers = _answers(args, ours)
        right = sum(a == b for a, b in zip(answers, PASSWORDS, strict=True))
        print(f"llama-server, {side}: {right} of {len(answers)} parallel requests are right")
        if answers != PASSWORDS:
            yield f"llama-server ({side}) answers {answers}"


def check_python(args: Namespace) -> Iterator[str]:
    """llama-cpp-python is all ctypes, so it runs from its source on the libraries built here."""
    environment = ["env", f"PYTHONPATH={SOURCE}", f"LLAMA_CPP_LIB_PATH={BIN}"]
    client = [sys.executable, "-c", _CLIENT, str(MODEL), str(args.threads), password_prompt(0)]
    answer = run([*environment, *client], ours=True).stdout.partition('"')[0].strip()
    print(f"llama-cpp-python: the answer is {'right' if answer == PASSWORDS[0] else 'wrong'}")
    if answer != PASSWORDS[0]:
        yield f"llama-cpp-python answers {answer!r}"
