"""Graph and image layers: softmax, aggregation, attention, convolution and pooling."""

__all__: list[str] = []
