"""Find checkpoint files, and read any trainer's into the weights of an encoder."""
