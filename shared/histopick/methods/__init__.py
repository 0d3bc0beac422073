"""These are the built-in benchmarks and rank metrics, which pyproject.toml registers."""
