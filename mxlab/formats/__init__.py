"""Block formats: arrays in, arrays out."""
