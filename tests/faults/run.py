"""Plants each fault of faults.py in a copy of the tree, and requires that a C test fails.

    run.py            all faults; it needs an x86 CPU with AVX2
    run.py NAME ...   some of them
    run.py --check    only lists the faults that no longer apply to the source

CI runs none of this, so a refactoring may leave a fault stale. That one is then named at the end.

The copy is in build/faults, and the checkout is never written. ccache makes it much faster.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

from faults import FAULTS, Build, Fault

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "build" / "faults"
COPIED = ["CMakeLists.txt", "CMakePresets.json", "cmake", "include", "integrations", "src", "tests"]
DEADLOCK_SECONDS = 900

# The programs that run first, since they are quick or catch much. All others follow.
FIRST = [
    "quantize",
    "kernels",
    "gradient_cases",
    "extremes",
    "dropout",
    "plan",
    "band",
    "cost",
    "every_key",
    "gradient_order",
    "isolation",
    "missing_keys",
    "balance",
    "masks",
    "key_blocks",
    "quantized_cache",
    "two_step",
    "cases",
    "bits",
    "gradient_bits",
    "forms",
    "random",
    "gradients",
]


def planted(fault: Fault) -> tuple[Path, str] | None:
    """The fault's file under the root, and its text with the fault. None if the fault is stale."""
    old = re.compile(r"\s+".join(map(re.escape, fault.old.split())))
    texts = {path: path.read_text() for path in (ROOT / "src").rglob(fault.file)}
    places = [path for path, text in texts.items() for _ in old.finditer(text)]
    if len(places) != 1:
        return None
    return places[0].relative_to(ROOT), old.sub(lambda _: fault.new, texts[places[0]])


def update_copy() -> None:
    """Writes only the files that differ, so that the last run's objects stay valid."""
    for name in COPIED:
        for source in [ROOT / name, *(ROOT / name).rglob("*")]:
            if not source.is_file() or "__pycache__" in source.parts:
                continue
            copy = COPY / source.relative_to(ROOT)
            if not copy.exists() or copy.read_bytes() != source.read_bytes():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(source.read_bytes())


def output_of(*command: str) -> str:
    done = subprocess.run(command, cwd=COPY, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def make(preset: str, *targets: str) -> None:
    output_of("cmake", "--build", f"build/{preset}", "--target", *targets)


def prepare(preset: str) -> dict[str, list[str]]:
    """Builds the sound tree, and returns the command of each test program, in the order to run."""
    options = ["-DBANDATTN_BUILD_EXAMPLES=OFF", "-DBANDATTN_WERROR=OFF"]
    output_of("cmake", "--preset", preset, "-G", "Unix Makefiles", *options)
    make(preset, "all")
    listing = json.loads(output_of("ctest", "--test-dir", f"build/{preset}", "--show-only=json-v1"))
    commands = {test["name"]: test.get("command", [""]) for test in listing["tests"]}
    names = [name for name, command in commands.items() if command[-1].endswith(f"/test_{name}")]
    rank = {name: n for n, name in enumerate(FIRST)}
    names.sort(key=lambda name: rank.get(name.removesuffix("_emulated"), len(FIRST)))
    return {name: commands[name] for name in names if not name.startswith("vec_")}


def compile_objects(build: Build) -> None:
    """CMake's /fast targets link without rebuilding the other instruction sets."""
    libraries = ["bandattn_emulated"] if build.emulated else ["bandattn", "bandattn_static"]
    make(build.preset, build.objects, *(f"{library}/fast" for library in libraries))


def machine_code(build: Build) -> list[bytes]:
    objects = (COPY / "build" / build.preset).glob(f"**/{build.objects}.dir/**/*.o")
    return [path.read_bytes() for path in sorted(objects)]


def first_failure(build: Build, name: str, command: list[str]) -> str | None:
    make(build.preset, f"test_{name}/fast")
    env = os.environ | {"BANDATTN_TEST_ISA": build.isa, "OMP_WAIT_POLICY": "passive"}
    if build.preset == "aarch64":  # as in make test-arm
        env |= {"QEMU_CPU": "max,sve=off", "BANDATTN_TEST_SCALE": "0.15"}
    with subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as program:
        watchdog = threading.Timer(DEADLOCK_SECONDS, program.kill)
        watchdog.start()
        try:
            for line in program.stdout:
                if line.startswith("FAILED "):
                    return line.removeprefix("FAILED ").strip()
            status = program.wait()
        finally:
            watchdog.cancel()
            program.kill()
    return None if status in (0, 77) else f"exit status {status}"


def catch(fault: Fault, programs: dict[str, list[str]]) -> tuple[str, str] | None:
    """Returns the first program that fails with the fault, and its failure."""
    place, faulty = planted(fault)
    path = COPY / place
    compile_objects(fault.build)
    sound, sound_code = path.read_text(), machine_code(fault.build)
    try:
        path.write_text(faulty)
        compile_objects(fault.build)
        if machine_code(fault.build) == sound_code:
            sys.exit(f"{fault.name} changes no code in {fault.build.objects}")
        for name, command in programs.items():
            if name.endswith("_emulated") != fault.build.emulated:
                continue
            if failure := first_failure(fault.build, name, command):
                return name, failure
        return None
    finally:
        path.write_text(sound)
        compile_objects(fault.build)


def main() -> int | str:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.names) - {fault.name for fault in FAULTS}:
        sys.exit(f"no such fault: {', '.join(sorted(unknown))}")
    faults = [fault for fault in FAULTS if not args.names or fault.name in args.names]
    stale = [fault.name for fault in faults if not planted(fault)]
    faults = [fault for fault in faults if fault.name not in stale]
    stale_report = f"stale, so update them in faults.py: {', '.join(stale)}" if stale else 0
    if args.check:
        return stale_report

    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        print("skipped: the faults for Arm, which need its cross compiler and qemu-user")
        faults = [fault for fault in faults if fault.build.preset != "aarch64"]
    update_copy()
    programs = {preset: prepare(preset) for preset in {fault.build.preset for fault in faults}}

    escaped, known_to_pass = 0, set()
    for fault in faults:
        start, build = time.monotonic(), fault.build
        caught = catch(fault, programs[build.preset])
        if caught and (caught[0], build.isa) not in known_to_pass:
            if first_failure(build, caught[0], programs[build.preset][caught[0]]):
                sys.exit(f"{caught[0]} fails without any fault")
            known_to_pass.add((caught[0], build.isa))
        escaped += not caught
        verdict = ": ".join(caught) if caught else "ESCAPED"
        print(f"{fault.name:40} {time.monotonic() - start:4.0f} s  {verdict}", flush=True)
    print(f"{len(faults) - escaped} of {len(faults)} faults were caught")
    return stale_report or int(escaped > 0)


if __name__ == "__main__":
    sys.exit(main())
