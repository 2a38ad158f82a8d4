"""The name by which the recommender finds its settings."""

from embedgpu.planning.defaults import settings_for_histories

__all__ = ["settings_for_histories"]
