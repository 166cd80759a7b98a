"""Graph and image layers: softmax, aggregation, attention, convolution and pooling."""

from ndsparse._ops.learning.attention import attention
from ndsparse._ops.learning.conv import ConvPlan, conv
from ndsparse._ops.learning.pool import pool
from ndsparse._ops.learning.softmax import log_softmax, softmax

__all__ = ["ConvPlan", "attention", "conv", "log_softmax", "pool", "softmax"]
