"""These benchmarks check that histopick's answers are right, on real and simulated runs."""
