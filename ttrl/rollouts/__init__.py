"""Pools of variants, layer reuse, the path screen, the engines and repair."""
