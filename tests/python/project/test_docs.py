"""The examples of the README and the docs run, and their links resolve.

doc_pages.py says which blocks count as examples.
"""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import doc_pages
from doc_pages import SKIPPED, check_output, examples, prose

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LIBRARY = ROOT / "build" / "release" / "libbandattn.so"
C_FLAGS = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def environments(page):
    """One for each process. A page that starts a process group gets two, as from torchrun."""
    if not any("init_process_group" in example.code for example in examples(page)):
        return [os.environ]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    return [os.environ | group | {"RANK": rank} for rank in "01"]


@each_of([page for page in PAGES if any(x.language != "c" for x in examples(page))])
def test_python_and_shell_examples(page, tmp_path):
    """In a process of its own, since a page may patch torch or install a module for good."""
    command, log = [sys.executable, doc_pages.__file__, page], tmp_path / "log"
    with log.open("a") as errors:
        processes = [
            subprocess.Popen(
                command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=errors, text=True
            )
            for env in environments(page)
        ]
    try:
        printed = [process.communicate(timeout=900)[0] for process in processes]  # against a hang
    finally:
        for process in processes:
            process.kill()
    if processes[0].returncode == SKIPPED:
        pytest.skip(printed[0])
    assert not any(process.returncode for process in processes), log.read_text()


@pytest.mark.parametrize(
    ("page", "example"),
    [
        pytest.param(page, example, id=f"{page.name}-{n}")
        for page in PAGES
        for n, example in enumerate(x for x in examples(page) if x.language == "c")
    ],
)
def test_c_examples(page, example, tmp_path):
    if not LIBRARY.exists():
        pytest.skip("build/release has no libbandattn.so: `make build` makes it")
    source, program = tmp_path / "example.c", tmp_path / "example"
    source.write_text(f'#line {example.line + 1} "{page}"\n{example.code}')
    command = [os.environ.get("CC", "cc"), *C_FLAGS, f"-I{ROOT / 'include'}", source, "-o", program]
    subprocess.run([*command, LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}", "-lm"], check=True)
    result = subprocess.run([program], stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout
    check_output(page, example, result.stdout)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_of([*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"])
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not resolves(link)] == []


# The first needs a GPU for its example, and the others are figures.
@each_of([page for page in PAGES if page.name not in ("gpu.md", "peers.md", "performance.md")])
def test_an_example_comes_before_the_first_table(page):
    lines = prose(page).splitlines()
    table = next((n for n, line in enumerate(lines, 1) if line.startswith("|")), len(lines) + 1)
    assert any(x.line < table for x in examples(page)), f"no example runs before line {table}"


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("```python\nx = 1\n```\n\n```python\nprint(x)\n```\n\n```text\n1\n```\n", True),
        ("```python\nprint(1)\n```\n\n```text\n2\n```\n", False),
        ("1. A step:\n\n   ```python\n   assert False\n   ```\n", False),
        ("<!-- not run: it fails -->\n```python\nassert False\n```\n", True),
        ("```console\n$ bandattn info\nsomething else\n```\n", False),
        ("```sh\nbandattn no-such-command\n```\n", False),
    ],
)
def test_only_a_right_page_passes(text, passes, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(text)
    if passes:
        doc_pages.run(page)
    else:
        with pytest.raises(AssertionError):
            doc_pages.run(page)
