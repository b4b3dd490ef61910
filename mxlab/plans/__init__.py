"""Plans: which recipe acts where, and what that costs."""
