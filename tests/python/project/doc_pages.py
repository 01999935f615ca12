"""Reads the code blocks of a Markdown page. As a script, runs its Python and shell examples.

What becomes of a fenced block depends on its language:

    python      runs; the blocks of a page share one namespace and one working folder, in order
    c           is a whole program, which test_docs.py compiles and runs
    sh          runs if it calls the `bandattn` command, and must exit with 0
    console     likewise; lines that start with "$ " are the commands, and the rest is their output
    text        straight after one of those, is what it must print; "..." stands for anything

A line `<!-- not run: REASON -->` before a block exempts it.
"""

import contextlib
import doctest
import io
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SKIPPED = 77  # the script's exit status when a model or the plug-in cannot be had

FENCE = re.compile(
    r"^(?P<exempt><!-- not run: \S[^\n]*-->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)
CALLS_THE_COMMAND = re.compile(r"^(\$ )?(\w+=\S* )*bandattn ", re.MULTILINE)


@dataclass
class Example:
    language: str
    code: str
    line: int  # of its opening fence
    output: str | None


def examples(page: Path) -> list[Example]:
    """The blocks that must run."""
    text, found = page.read_text(), []
    fences = list(FENCE.finditer(text))
    for fence, after in zip(fences, [*fences[1:], None], strict=False):
        language, output = fence["language"], None
        code = re.sub(f"(?m)^{fence['indent']}", "", fence["code"])
        is_command = language in ("sh", "console") and CALLS_THE_COMMAND.search(code)
        if fence["exempt"] or not (language in ("python", "c") or is_command):
            continue
        if language == "console":
            output = re.sub(r"(?m)^\$ .*\n", "", code)
            code = "\n".join(re.findall(r"(?m)^\$ (.*)", code))
        elif after and after["language"] == "text" and text[fence.end() : after.start()].isspace():
            output = after["code"]
        line = text.count("\n", 0, fence.start("language")) + 1
        found.append(Example(language, code, line, output))
    return found


def prose(page: Path) -> str:
    """The page with its code blocks blanked, so that lines keep their numbers."""
    return FENCE.sub(lambda fence: "\n" * fence[0].count("\n"), page.read_text())


def check_output(page: Path, example: Example, printed: str) -> None:
    if example.output is not None:
        matches = doctest.OutputChecker().check_output(example.output, printed, doctest.ELLIPSIS)
        assert matches, f"{page}:{example.line} shows\n{example.output}but prints\n{printed}"


def _run_python(page: Path, example: Example, namespace: dict) -> str:
    code = compile("\n" * example.line + example.code, page, "exec")  # tracebacks cite the page
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, namespace)
    except OSError as error:
        if "from_pretrained" not in example.code:
            raise
        print(f"{page.name} from line {example.line} on: {error}")
        sys.exit(SKIPPED)
    return printed.getvalue()


def _run_shell(page: Path, example: Example) -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-e", "-c", example.code],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        text=True,
    )
    # The doctor exits with 1 for a fault, which an example may show.
    allowed = (0, 1) if example.output else (0,)
    assert result.returncode in allowed, f"{page}:{example.line} exits with {result.returncode}"
    return result.stdout


def run(page: Path) -> None:
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        if example.language == "python":
            check_output(page, example, _run_python(page, example, namespace))
        elif example.language != "c":
            check_output(page, example, _run_shell(page, example))


if __name__ == "__main__":
    run(Path(sys.argv[1]))
