"""How far a search strays from the best of its starts."""

import itertools

from embedgpu.planning.defaults import Keywords

# The search around the best start multiplies and divides each of these by up to so much.
_REACHES = {"lr": 4, "temperature": 1.5, "margin": 2, "epoch": 2.5, "dim": 2, "dropout_lhs": 2}


def knobs_of(start: Keywords) -> list[str]:
    """The settings that the search varies. A model that is not trained has none."""
    return [name for name in _REACHES if name in start] if start.get("epoch") != 0 else []


def sizes_around(start: Keywords) -> list[Keywords]:
    """The start with each dim that it may get and a range of epochs. Only these can change a GPU's kernel."""
    turns = {"dim": (0, 1, -1), "epoch": (0, 1, -1, 0.5, -0.5)}
    turns = {name: each for name, each in turns.items() if name in knobs_of(start)}
    return [turned(start, dict(zip(turns, each, strict=True))) for each in itertools.product(*turns.values())]


def turned(start: Keywords, turns: dict[str, float]) -> Keywords:
    """A start, with each knob turned by -1 to 1. The values are round, since people will read them."""
    changed = dict(start)
    for name, turn in turns.items():
        value, factor = start[name], _REACHES[name] ** turn
        if name == "dim":  # A GPU compiles its kernel anew for each.
            changed[name] = int(value * _REACHES[name] ** round(turn))
        elif name == "epoch":
            changed[name] = max(1, round(value * factor))
        elif name == "dropout_lhs":  # What is kept changes by the factor.
            changed[name] = max(0.0, round(1 - (1 - value) * factor, 2))
        else:
            changed[name] = float(f"{value * factor:.2g}")
    return changed
