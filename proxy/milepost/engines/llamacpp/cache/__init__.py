"""The mirror of llama.cpp's slots, checkpoints and prompt cache."""
