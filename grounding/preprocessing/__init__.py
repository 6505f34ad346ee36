"""Image loading, tiling, text queries and batch collation."""
