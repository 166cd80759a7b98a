"""The errors and warnings that are particular to sparse arrays."""


class CapacityError(ValueError):
    """A result needs more entries than `nse` allows, or its size cannot be known while tracing."""


class SparseEfficiencyError(ValueError):
    """An operation would store far more than its input does."""


class SparseEfficiencyWarning(UserWarning):
    """An operation stores far more than its input does, or takes a slow path."""


class CuSparseEfficiencyWarning(SparseEfficiencyWarning):
    """The vendor's library was asked for, but has no kernel for this operation."""
