"""Predicting the missing links of a knowledge graph or a network, and vectors for its nodes."""

from embedgpu.graph.graph import Graph

__all__ = ["Graph"]
