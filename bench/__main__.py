"""Times bandattn against PyTorch's SDPA in alternating runs."""

import argparse
from functools import partial
from statistics import median

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import bandattn

from .timing import Run, alternate, median_ratio
from .workloads import WORKLOADS, Workload

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def torch_run(w: Workload, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Run:
    """SDPA in its fastest form, and without sinks, which it lacks."""
    if w.sq == 1 and not w.window:
        return partial(sdpa, q.view(w.batch, w.kv_heads, -1, w.dim), k, v)
    if not w.window and (w.sq == w.sk or not w.causal):
        return partial(sdpa, q, k, v, is_causal=w.causal, enable_gqa=True)
    keeps = torch.ones(w.sq, w.sk, dtype=torch.bool).tril(w.sk - w.sq)
    keeps = keeps.triu(w.sk - w.sq - w.window + 1) if w.window else keeps
    return partial(sdpa, q, k, v, torch.where(keeps, 0, -torch.inf).to(q.dtype), enable_gqa=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[w.name for w in WORKLOADS])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["f32", "bf16"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    print(bandattn.info(), "against torch", torch.__version__)
    for w in WORKLOADS:
        for name in options.dtypes if not options.only or w.name in options.only else ():
            q, k, v = w.tensors(DTYPES[name])
            sinks = torch.randn(w.heads) if w.sinks else None
            views = (x.transpose(1, 2) for x in (q, k, v))
            ours = partial(bandattn.attention, *views, sinks=sinks, **w.band)
            times = alternate({"ours": ours, "torch": torch_run(w, q, k, v)}, options.rounds)
            seconds, ratio = median(times["ours"]), median_ratio(times["torch"], times["ours"])
            print(
                f"{w.name:15} {name:5} {seconds * 1e3:8.3f} ms {w.flop / seconds / 1e9:6.1f} GFLOP/s"
                f" {ratio:6.2f}x torch",
                flush=True,
            )


if __name__ == "__main__":
    main()
