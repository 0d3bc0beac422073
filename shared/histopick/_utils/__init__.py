"""This is plumbing that knows nothing of scores or selections."""
