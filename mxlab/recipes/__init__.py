"""Recipes: a format and the steps around it."""
