"""The pieces that operations are built from."""
