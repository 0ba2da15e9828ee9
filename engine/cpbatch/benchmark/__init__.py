"""Benchmarks of the engine against reference optimisers, on the same data and cores."""
