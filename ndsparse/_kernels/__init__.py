"""Primitives over plain arrays, each with a portable rule and native lowerings."""
