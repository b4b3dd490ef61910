"""Results: the xarray schema, its tables and its folder."""
