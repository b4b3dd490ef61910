"""Writing quantized checkpoints that stock engines load."""
