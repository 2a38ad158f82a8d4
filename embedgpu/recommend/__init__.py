"""Recommending items to users, with the interface of the `implicit` library."""

try:
    import scipy  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("embedgpu.recommend needs SciPy: install embedgpu with the extra `recommend`.") from error

from embedgpu.recommend.recommender import Recommender
from embedgpu.recommend.splitting import hold_out_from, hold_out_last

__all__ = ["Recommender", "hold_out_from", "hold_out_last"]
