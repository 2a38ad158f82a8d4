from embedgpu.system.signals import Postponed, uninterrupted

__all__ = ["Postponed", "uninterrupted"]
