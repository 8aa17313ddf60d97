"""Continue some prompts greedily. Each has a state of its own, and their steps share launches.

    optimum-cli export onnx --model distilbert/distilgpt2 --task text-generation-with-past distilgpt2
    python examples/generate.py distilgpt2 "The river ran" "In the beginning there was"

Needs `tokenizers`. The folder may hold any decoder that optimum exports with its cache.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import headrace as hr


def generate(session: hr.Session, prompts: list[list[int]], steps: int) -> Iterator[list[int]]:
    """Yields the next token of each prompt."""
    names = {spec.name for spec in session.inputs}
    states, lengths, new = [session.state() for _ in prompts], [0] * len(prompts), prompts
    for _ in range(steps):
        futures = []
        for index, (state, tokens) in enumerate(zip(states, new, strict=True)):
            start, lengths[index] = lengths[index], lengths[index] + len(tokens)
            feed = {
                "input_ids": np.array([tokens]),
                "attention_mask": np.ones((1, lengths[index]), np.int64),
                "position_ids": np.arange(start, lengths[index])[None],
            }
            futures.append(session.submit({name: feed[name] for name in names & feed.keys()}, state=state))
        chosen = [int(future.result()["logits"][0, -1].argmax()) for future in futures]
        new = [[token] for token in chosen]
        yield chosen


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Continue some prompts greedily.")
    parser.add_argument("folder", type=Path, help="with model.onnx and tokenizer.json")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--tokens", type=int, default=40)
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()
    prompts = [tokenizer.encode(prompt).ids for prompt in args.prompts]
    with hr.Session(args.folder / "model.onnx", merge=True) as session:
        steps = list(generate(session, prompts, args.tokens))
    for prompt, *tokens in zip(prompts, *steps, strict=True):
        print(repr(tokenizer.decode(prompt + tokens)))


if __name__ == "__main__":
    main()
