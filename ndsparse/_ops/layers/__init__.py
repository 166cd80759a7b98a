"""Graph and image layers: softmax, attention, convolution and pooling."""
