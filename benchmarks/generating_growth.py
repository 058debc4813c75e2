"""How the time and memory of `vs.generate` grow with its steps and its prompts."""

import functools
from collections.abc import Iterator

import keras

import varseq_tf as vs
from benchmarks import memory
from benchmarks.results import Row, Table, Target, column
from benchmarks.scale import Scale

ROWS, UNITS = 8, 16
STEPS, FEW_TOKENS = 2_000, 20
PROMPT, MANY_TOKENS = 100, 20_000


@functools.cache
def _model(tokens: int, recurrent: bool) -> keras.Model:
    first = [keras.Input((None,), dtype="int32", ragged=True), keras.layers.Embedding(tokens, UNITS)]
    middle = [keras.layers.GRU(UNITS, return_sequences=True)] if recurrent else []
    return vs.Sequential([*first, *middle, keras.layers.Dense(tokens)])


def _peak(tokens: int, recurrent: bool, length: int) -> float:
    model, prompts = _model(tokens, recurrent), vs.ragged([[1] * length] * ROWS)
    vs.generate(model, prompts[:, :1], max_steps=2)
    before = memory.reset_peak()
    vs.generate(model, prompts, max_steps=2)
    return (memory.resident("VmHWM") - before) / 2**20


def generating_growth(scale: Scale) -> Iterator[Table]:
    # A quick run shares one trace of a model that has next to nothing to trace.
    steps, prompt, tokens, recurrent = scale.choose(
        (STEPS, PROMPT, MANY_TOKENS, True), (1, 1, FEW_TOKENS, False)
    )
    run = functools.partial(vs.generate, _model(FEW_TOKENS, recurrent), [[1]] * ROWS)
    rows: list[Row] = []
    for width in scale.choose((1, 4), (1,)):
        times = scale.race(
            {
                f"{count:,} steps": functools.partial(run, max_steps=count, beam_width=width)
                for count in (steps, 10 * steps)
            }
        )
        short, long = times.values()
        rows.append({"beam width": str(width), **times, "growth": long / short / 10})
    yield Table(
        "Generating many tokens",
        f"Milliseconds for one call of `vs.generate` on {ROWS} rows. The model is small, so that the "
        f"search's own cost shows: {FEW_TOKENS} tokens and a GRU({UNITS}). A growth of 1 is linear.",
        rows,
        [
            Target(
                "`generate`: growth of the time for each step", max(column(rows, "growth")), 1.5, at_most=True
            )
        ],
    )
    rows = [
        {
            "prompt": f"{length:,} tokens",
            "peak": memory.in_new_process(scale, _peak, tokens, recurrent, length),
            "the scores of all steps": ROWS * length * tokens * 4 / 2**20,
        }
        for length in (prompt, 10 * prompt)
    ]
    yield Table(
        "Memory for long prompts",
        f"The peak of extra resident memory in MiB, for {ROWS} prompts and {MANY_TOKENS:,} tokens to choose "
        "from. Only each prompt's last step is scored. The last column is what the scores of all would take.",
        rows,
        [Target("`generate`: MiB for the long prompts", column(rows, "peak")[-1], 50, True, "")],
    )
