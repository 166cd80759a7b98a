"""Plans: index work that is done once and applied to many sets of values."""
