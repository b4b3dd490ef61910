"""The steps and roundings that users define, on the interface of the built-in ones."""
