"""The comparison with each op's float64 oracle, which the tests and `doctor` share."""
