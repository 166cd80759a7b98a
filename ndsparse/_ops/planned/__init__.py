"""Products of two sparse arrays, and plans that separate symbolic from numeric work."""

from ndsparse._ops.planned.gather import gather, scatter_add
from ndsparse._ops.planned.product_plan import ProductPlan
from ndsparse._ops.planned.transpose_plan import TransposePlan
from ndsparse._ops.planned.union_plan import UnionPlan

__all__ = ["ProductPlan", "TransposePlan", "UnionPlan", "gather", "scatter_add"]
