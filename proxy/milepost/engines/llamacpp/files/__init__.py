"""The layout of llama.cpp's slot files: thinning one, taking it apart and building another."""
