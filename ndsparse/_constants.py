"""The dtypes and constants that pydata `sparse` and the array API have at their top level."""

import numpy as np

bool = np.bool_
int8, int16, int32, int64 = np.int8, np.int16, np.int32, np.int64
uint8, uint16, uint32, uint64 = np.uint8, np.uint16, np.uint32, np.uint64
float16, float32, float64 = np.float16, np.float32, np.float64
complex64, complex128 = np.complex64, np.complex128
e, inf, nan, newaxis, pi = np.e, np.inf, np.nan, np.newaxis, np.pi
