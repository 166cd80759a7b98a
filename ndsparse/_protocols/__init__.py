"""NumPy's and the array API's dispatch, which look operations up among the public names."""
