"""Matrix products and tensor contractions."""
