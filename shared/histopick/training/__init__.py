"""DINO pre-training (Caron et al., 2021). `loop.train` is the loop."""
