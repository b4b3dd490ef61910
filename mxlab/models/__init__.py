"""One decoder with thin families. It knows sites, not quantization."""
