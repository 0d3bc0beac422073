"""Benchmarks of what pathology encoders are judged by. Each uses `histopick.plugins` alone."""
