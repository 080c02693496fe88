"""Inference-only methods, selectors, metrics and statistics."""
