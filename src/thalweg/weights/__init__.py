"""Reading the weights that any trainer has saved, and the PCA of a series of them."""
