"""Single passes over the matrices of the linear head's backward: scaling rows, and what its fp8 matmuls need."""
