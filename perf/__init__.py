"""These benchmarks check speed and memory, as ratios of contenders that take turns in one run."""
