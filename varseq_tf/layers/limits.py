"""The limit on windows, strides and dilations."""

MOST_STEPS = 2**20  # 23 seconds of sound at 44.1 kHz


def within(name: str, steps: int, remedy: str) -> int:
    if steps > MOST_STEPS:
        raise ValueError(f"Expected {name} to be at most {MOST_STEPS:,} steps, got {steps:,}. {remedy}")
    return steps
