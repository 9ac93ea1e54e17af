"""Where a step's time goes, by operator.

python benchmarks/step_profile.py MODEL --quantize int4 --prompt 512 --streams 1
"""

import argparse
import time
from collections import Counter
from pathlib import Path

from expertmesh import LLM, SamplingParams
from expertmesh.cli.bench.commands import sample_text
from expertmesh.cli.bench.speed import cold_prompt

OPERATORS = "embed rotary rms_norm linear attend route mix_experts add_partials take_rows draw".split()  # noqa: SIM905


def instrument(ops, seconds: Counter) -> None:
    """Times each operator. Graphs are turned off, so the remainder overstates what Python really costs."""

    def timed(name, operator):
        def call(*arguments):
            start = time.perf_counter()
            result = operator(*arguments)
            label = f"linear to {arguments[2].shape[1]}" if name == "linear" else name
            seconds[label] += time.perf_counter() - start
            return result

        return call

    for name in OPERATORS:
        setattr(ops, name, timed(name, getattr(ops, name)))
    ops.record = lambda body: body


def report(title: str, seconds: Counter, total: float, steps: int) -> None:
    print(f"{title}: {1000 * total / steps:.2f} ms")
    for name, spent in [*seconds.most_common(), ("(Python)", total - seconds.total())]:
        print(f"  {name:<18}{1000 * spent / steps:10.3f} ms{spent / total:8.1%}")
    seconds.clear()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--text", type=Path)
    options = parser.parse_args()

    llm = LLM(options.model, options.quantize, shared_prefill_chunk=512)
    text = llm.tokenizer.encode(sample_text(options.text))
    llm.generate(cold_prompt(text, 512), SamplingParams(max_tokens=1))
    instrument(llm.ops, seconds := Counter())
    prompts = [cold_prompt(text, options.prompt) for _ in range(options.streams)]
    parts = llm.stream_batch(prompts, SamplingParams(temperature=0, ignore_eos=True))

    start = time.perf_counter()
    while next(parts)[0] != options.streams - 1:
        pass
    report("prefill", seconds, time.perf_counter() - start, 1)
    start = time.perf_counter()
    for _ in range(options.steps * options.streams):
        next(parts)
    report("decode step", seconds, time.perf_counter() - start, options.steps)


if __name__ == "__main__":
    main()
