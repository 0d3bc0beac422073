"""Nuclei segmentation on a frozen encoder. `benchmark.evaluate` ties the parts together."""
