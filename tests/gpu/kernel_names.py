"""The kernels that use matrix instructions, from their mangled names."""

import re

KERNELS = ["attend", "query_gradients", "key_gradients"]


def matrix_kernel(mangled):
    """Its name, type and width, or None."""
    found = re.match(rf"_ZN2ba\d+({'|'.join(KERNELS)})ILi(\d)ELi(\d+)E", mangled)
    return found and (found[1], {"2": "f16", "3": "bf16"}[found[2]], int(found[3]))
