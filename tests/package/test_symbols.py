"""A kernel function in a profile names its instruction set, and can be found in the source."""

import re

from programs import BUILD, ROOT, run

OBJECTS = BUILD / "CMakeFiles"


def test_kernel_functions_name_their_source_and_instruction_set():
    source = "".join(path.read_text() for path in (ROOT / "src/cpu/kernels").rglob("*.[ch]"))
    defined = set(re.findall(r"(\w+)\)?\((?=[^;{}]*\) \{)", source))
    objects = list(OBJECTS.glob("bandattn_*.dir/src/cpu/kernels/**/*.o"))
    assert objects
    for path in objects:
        isa = path.relative_to(OBJECTS).parts[0].removeprefix("bandattn_").removesuffix(".dir")
        # Helpers from src/core start with ba_ and have no variant, being the same in every kernel.
        functions = re.findall(r" [tT] (ba_\w+__\w+|(?!ba_)\w+)", run("nm", path))
        assert functions
        assert not [f for f in functions if not f.endswith(isa)], path
        assert not [f for f in functions if f.partition("__")[0] not in defined], path
