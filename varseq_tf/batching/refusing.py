"""The ways in which batching gives up."""


class NoRule(Exception):
    """This way cannot serve, so the next is tried: a trace after a known layer, the loop after a rule."""


class NeedsWidth(NoRule):
    """Steps meet an axis of fixed size."""


class HiddenShape(ValueError):
    """The loop cannot hand a result on, so the whole call runs on each row."""


class CannotStream(ValueError):
    pass


def need(condition: object) -> None:
    if not condition:
        raise NoRule
