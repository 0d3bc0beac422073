"""Speed and memory targets, as ratios of contenders that alternate in one run."""
