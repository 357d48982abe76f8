"""Serves the two adapters of demo_adapters.py, and asks each the same question."""

import io
from contextlib import redirect_stderr

from lorabay import LLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = [None, "./demo-adapters/pirate", "./demo-adapters/json"]
QUESTION = "What is the capital of Japan?"  # not among their examples
PROMPT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"

# The server's log goes to stderr. A start that fails raises an error all the same.
with redirect_stderr(io.StringIO()), LLM(MODEL) as llm:
    outputs = llm.generate([PROMPT] * len(ADAPTERS), ADAPTERS, max_tokens=40, temperature=0)

print(f"\n{QUESTION}\n")
for output in outputs:
    print(f"{output.adapter or 'base model':>22}: {output.text}")
print(f"\nTo serve them yourself: .venv/bin/lorabay serve --model-id {MODEL}")
