"""An Ollama server on loopback, with its own home."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..llama.answers import free_port, request
from ..llama.programs import MODEL, Command
from .ways import HOSTS, THREADS, Way, check_log, installed

PROGRAM = HOSTS / "ollama-0.24.0/bin/ollama"
ENGINES = {"llama.cpp's engine": "0", "its own engine": "1"}

Generate = Callable[[str, int], dict[str, Any]]


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with suppress(ConnectionError):
            request(port, "/api/version")
            return
        time.sleep(0.05)
    raise RuntimeError(f"Ollama exited with {server.returncode}")


@contextmanager
def server(way: Way, engine: str, flash_attention: bool = True) -> Iterator[Generate]:
    """Yields a function from a prompt and a count of tokens to Ollama's answer."""
    port = free_port()

    def generate(prompt: str, tokens: int) -> dict[str, Any]:
        options = {"temperature": 0, "num_predict": tokens, "num_ctx": 4096, "num_thread": THREADS}
        body = {"model": "small", "prompt": prompt, "raw": True, "stream": False}
        answer: dict[str, Any] = request(port, "/api/generate", body | {"options": options})
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer

    with installed(PROGRAM, way, "lib/ollama") as command, tempfile.TemporaryDirectory() as home:
        environment = os.environ | {
            "HOME": home,
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_FLASH_ATTENTION": str(int(flash_attention)),
            "OLLAMA_NEW_ENGINE": ENGINES[engine],
        }
        recipe, log = Path(home, "Modelfile"), Path(home, "log")
        recipe.write_text(f'FROM "{MODEL}"\n')
        with (
            log.open("wb") as sink,
            subprocess.Popen(
                [*command, "serve"], env=environment, stdout=sink, stderr=sink
            ) as process,
        ):
            try:
                _wait_for(process, port)
                create: Command = [PROGRAM, "create", "small", "-f", recipe]
                subprocess.run(create, env=environment, capture_output=True, check=True)
                yield generate
            finally:
                process.send_signal(signal.SIGINT)
        said = log.read_text(errors="replace")
    check_log(said, way)
    if ("starting ollama engine" in said.rpartition('msg="starting runner"')[2]) != (
        ENGINES[engine] == "1"
    ):
        raise RuntimeError(f"the model did not run in {engine}:\n{said[-2000:]}")
