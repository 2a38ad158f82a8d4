"""A shop's orders, made up so that the right recommendations are known."""

import numpy as np
import pandas as pd

from embedgpu.recommend import Recommender

AISLES, PER_AISLE = 5, 20
FIRST_DAY = pd.Timestamp("2024-01-01")


def orders(users=400, seed=0, *, in_series=False, first_user=0):
    """Each user buys 6 items of one aisle, a day apart. `in_series`, each is the successor of the one before."""
    generator, rows = np.random.default_rng(seed), []
    for user in range(first_user, first_user + users):
        places = generator.choice(PER_AISLE, 6, replace=False)
        if in_series:
            places = (places[0] + np.arange(6)) % PER_AISLE
        rows += [
            (user, f"{user % AISLES}-{place}", FIRST_DAY + pd.Timedelta(days=day)) for day, place in enumerate(places)
        ]
    return pd.DataFrame(rows, columns=["customer_id", "sku", "date"])


def on_day(day, pairs):
    return pd.DataFrame(pairs, columns=["customer_id", "sku"]).assign(date=FIRST_DAY + pd.Timedelta(days=day))


def aisles(items):
    return {int(item[0]) for item in np.ravel(items)}


def recommender(device="cpu", **keywords):
    return Recommender(**{"dim": 16, "deterministic": True, "device": device} | keywords)


def assert_same_answers(actual, expected):
    assert actual[0].tolist() == expected[0].tolist()
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-5)
