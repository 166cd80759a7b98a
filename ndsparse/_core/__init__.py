"""The array classes, patterns, and the checks on what goes into them."""
