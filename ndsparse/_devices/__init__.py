"""Batches and matrices over many devices."""
