"""Graph and image layers: softmax, aggregation, attention, convolution and pooling."""
