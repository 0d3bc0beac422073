"""`make study`: continue a real encoder, and test the picks on it. See docs/study.md."""
