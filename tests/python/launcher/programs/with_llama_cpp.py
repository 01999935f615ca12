"""Evaluates a prompt. The second argument holds options for Llama."""

import json
import sys

from llama_cpp import Llama

llama = Llama(sys.argv[1], logits_all=True, verbose=False, n_threads=1, **json.loads(sys.argv[2]))
llama.eval(list(range(3, 23)))
print(json.dumps({"logits": llama.scores[:20].tolist()}))
