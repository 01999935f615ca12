"""The installed C package and the wheel, as someone outside the project meets them."""

import os
import re
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from programs import ROOT, needs, run

CONSUMER = Path(__file__).parent / "consumer"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place and moved to another."""
    folder = tmp_path_factory.mktemp("package")
    run("cmake", "--install", ROOT / "build/release", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_find_package(prefix, tmp_path):
    run("cmake", "-S", CONSUMER, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "shared") == run(tmp_path / "static") == "3.5"


@needs("pkg-config", "c++")
@pytest.mark.parametrize("compiler", ["cc -std=c99", "c++ -x c++ -std=c++11"])
@pytest.mark.parametrize("static", [False, True])
def test_pkg_config(prefix, tmp_path, compiler, static):
    folder = next(prefix.rglob("pkgconfig"))
    query = ["--cflags", "--libs", *["--static"] * static]
    flags = run("pkg-config", *query, "bandattn", PKG_CONFIG_PATH=folder).split()
    if static:
        flags[flags.index("-lbandattn")] = "-l:libbandattn.a"
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run(*compiler.split(), *strict, CONSUMER / "main.c", "-o", tmp_path / "main", *flags)
    assert run(tmp_path / "main", LD_LIBRARY_PATH="" if static else folder.parent) == "3.5"


@needs("clang-19")
@pytest.mark.parametrize("language", ["/TC", "/TP"])
@pytest.mark.parametrize("role", ["/DUSING", "/DBANDATTN_BUILDING"])
def test_the_header_as_msvc_reads_it(tmp_path, language, role):
    """Clang's imitation of it: Microsoft's macros and extensions, and none of GCC's."""
    source = tmp_path / "main.c"
    source.write_text(
        "#include <bandattn.h>\n#if defined(__GNUC__) || !defined(_MSC_VER)\n#error\n#endif\n"
        "int main(void) { bandattn_args a = BANDATTN_ARGS_INIT;"
        "return bandattn_attention(0, &a, 0); }\n"
    )
    flags = ["/Zs", "/W4", "/WX", "/clang:-ffreestanding", f"/I{ROOT}/include", language, role]
    run("clang-19", "--driver-mode=cl", *flags, "--", source)


@needs("nm")
def test_only_the_header_is_exported(prefix):
    header = (prefix / "include/bandattn.h").read_text()
    declared = set(re.findall(r"^BANDATTN_API \w+\s+(\w+)", header, re.MULTILINE))
    symbols = run("nm", "-D", "--defined-only", next(prefix.rglob("libbandattn.so")))
    assert {line.split()[-1] for line in symbols.splitlines()} == declared


@needs("nm", "readelf")
def test_the_ggml_plug_in_brings_nothing_into_its_host(prefix):
    assert (prefix / "include/bandattn_ggml.h").exists()
    assert any(prefix.rglob("libbandattn_ggml.a"))
    (plug_in,) = prefix.rglob("libbandattn_ggml.so")
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", plug_in).split()
    assert exported == [
        "bandattn_read_tally",
        "ggml_compute_forward_flash_attn_ext",
        "ggml_compute_forward_gated_delta_net",
        "ggml_compute_forward_lightning_indexer",
        "ggml_compute_forward_soft_max",
    ]
    needed = re.findall(r"NEEDED.*\[lib(\w+)", run("readelf", "-d", plug_in))
    assert set(needed) <= {"c", "dl", "m", "pthread"}


def resolved_library(program):
    return str(Path(re.search(r"libbandattn\S* => (\S+)", run("ldd", program))[1]).resolve())


def built_in(folder):
    """pip and build copy the source to a temporary folder. With its paths made relative, ccache
    finds the kernels that the other builds compiled."""
    return {"TMPDIR": folder, "CCACHE_BASEDIR": folder}


def check_in_a_new_environment(folder, requirement):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = sys.executable, "-m", "pip", "--python", folder
    run(*pip, "install", requirement, **built_in(folder.parent))
    assert run(folder / "bin/python", "-I", Path(__file__).with_name("smoke.py")) == "pthreads"
    facts = dict(
        line.split(maxsplit=1) for line in run(folder / "bin/bandattn", "info").splitlines()
    )
    header, library = Path(facts["header"]), Path(facts["library"])
    run("cc", f"-I{header.parent}", CONSUMER / "main.c", library, "-o", folder / "main")
    assert run(folder / "main", LD_LIBRARY_PATH=library.parent) == "3.5"
    activated = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    for name, options, path in [
        ("activated", [], activated),
        ("named", [f"-Dbandattn_DIR={facts['cmake']}"], os.environ["PATH"]),
    ]:
        run("cmake", "-S", CONSUMER, "-B", folder / name, *options, PATH=path)
        run("cmake", "--build", folder / name)
        assert str(library.parent.resolve()) in resolved_library(folder / name / "shared")
        assert run(folder / name / "shared") == "3.5"
    flags = run("pkg-config", "--cflags", "--libs", facts["pkg-config"]).split()
    run("cc", CONSUMER / "main.c", "-o", folder / "main", *flags)
    assert run(folder / "main") == "3.5"
    assert "libbandattn_ggml.so" in run(folder / "bin/bandattn", "run", "cat", "/proc/self/maps")
    modules = folder / "bin/python", "-c", "import sys; print(*sys.modules)"
    hooked = set(run(folder / "bin/bandattn", "run", *modules).split())
    assert hooked ^ set(run(*modules).split()) == {"_bandattn_startup"}


def test_a_wheel_built_from_the_sdist(tmp_path):
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        ROOT,
        **built_in(tmp_path),
    )
    (wheel,) = tmp_path.glob("bandattn-*-cp311-abi3-*.whl")
    assert "bandattn/libbandattn_onnxruntime.so" in ZipFile(wheel).namelist()
    check_in_a_new_environment(tmp_path / "venv", wheel)


@needs("git")
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url(tmp_path):
    check_in_a_new_environment(tmp_path / "venv", f"git+{ROOT.as_uri()}")
